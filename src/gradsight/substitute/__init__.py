"""Give a forward pass another backward pass: BPDA (Athalye, Carlini and Wagner, 2018)."""

from gradsight.substitute.graft import substitute
from gradsight.substitute.wrapper import BPDAWrapper

__all__ = ["BPDAWrapper", "substitute"]
