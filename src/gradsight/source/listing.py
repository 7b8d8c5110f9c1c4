"""The supported NumPy functions, as the manual lists them: ``python -m gradsight.source.listing``."""

import textwrap
from collections.abc import Hashable

import numpy as np

from gradsight.source.library.table import ENTRIES


def supported() -> str:
    paragraphs = []
    for title, owner in (("np", np), ("np.linalg", np.linalg), ("np.ndarray", np.ndarray)):
        public = {name: value for name, value in vars(owner).items() if name[0] != "_" and isinstance(value, Hashable)}
        entries = {name: ENTRIES[value] for name, value in public.items() if value in ENTRIES}
        names = sorted(name for name, entry in entries.items() if entry.op or entry.equivalent)
        paragraphs.append(textwrap.fill(f"**`{title}`**: {', '.join(names)}.", 120))
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    print(supported())
