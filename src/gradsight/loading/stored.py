"""What a reader found, before its layout and labels are settled."""

from dataclasses import dataclass, field

import numpy as np

from gradsight.loading.lazy import Array

NO_LABELS = "none"


@dataclass
class Stored:
    x: Array
    labels: np.ndarray | None = None
    """Numbers or names, as they were saved."""
    classes: tuple[str, ...] | None = None
    """The names of the class numbers, where the file gives them."""
    notes: list[str] = field(default_factory=list)
    files: tuple[str, ...] | None = None
    folders: tuple[str, ...] = ()
    """Every class folder, also those with no image among the examples."""
    empty_folders: tuple[str, ...] = ()
    untyped: bool = False
    """Whether the inputs were text, where a float may have been an integer."""
