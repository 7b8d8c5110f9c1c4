"""One place where a gradient breaks."""

import linecache
from dataclasses import dataclass
from typing import Literal

from gradsight.escaping import printable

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

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        lines = [f"{self.kind} at {self.file}:{self.line}", source and f"    {source}", self.message]
        if self.library_file:
            lines.append(f"Inside {self.library_file}:{self.library_line}")
        if self.parameters:
            lines.append(f"No gradient reaches: {', '.join(self.parameters)}")
        return "\n".join(printable(line) for line in (*lines, f"Remedy: {self.remedy}") if line)
