"""One place where a gradient breaks."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["cut", "flat", "saturated", "nonfinite", "wrong", "random"]


@dataclass(frozen=True)
class Finding:
    """`file` and `line` are the user's. If the cause is inside a library, `library_file` and `library_line` say where.

    `parameters` names the module's parameters that get no gradient because of this line.
    """

    kind: Kind
    file: str
    line: int
    op: str
    message: str
    remedy: str
    library_file: str | None = None
    library_line: int | None = None
    parameters: tuple[str, ...] = ()
