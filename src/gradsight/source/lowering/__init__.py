"""From Python's syntax to the intermediate form. Helpers are inlined, and what is unsupported is refused here."""

from gradsight.source.lowering.calls import Lowering as Lowering
