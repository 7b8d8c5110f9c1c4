"""Which source line made a call."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_DEMO = _PACKAGE + "demo" + os.sep
_TORCH = str(Path(torch.__file__).parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_TORCH_PLUMBING = tuple(
    _TORCH + part
    for part in (
        "_",
        "overrides.py",
        f"utils{os.sep}_",
        f"autograd{os.sep}",
        os.path.join("nn", "modules", "module.py"),
    )
)


class Owner(IntEnum):
    """Whose code a file is. The highest on the stack is blamed."""

    PLUMBING = 0
    TORCH = 1
    LIBRARY = 2
    USER = 3


class Site(NamedTuple):
    """The user's line, and the library's line below it when the call was made inside a library."""

    file: str
    line: int
    library_file: str | None = None
    library_line: int | None = None

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@cache
def owner_of(file: str) -> Owner:
    if file.startswith(_DEMO):
        return Owner.USER
    if file.startswith((_PACKAGE, "<frozen", *_TORCH_PLUMBING)):
        return Owner.PLUMBING
    if file.startswith(_TORCH):
        return Owner.TORCH
    if "site-packages" in file or "dist-packages" in file:
        return Owner.LIBRARY
    return Owner.PLUMBING if file.startswith(_STANDARD) else Owner.USER


def frames_until(stop: CodeType | None) -> Iterator[FrameType]:
    """The stack from the inside out, up to the frame that runs `stop`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not stop:
        yield frame
        frame = frame.f_back


def current_site(stop: CodeType | None = None) -> Site:
    """The line to blame for the call now running. Frames from `stop` outwards are not looked at."""
    best, best_owner = ("<unknown>", 0), Owner.PLUMBING
    below = best
    for frame in frames_until(stop):
        owner = owner_of(frame.f_code.co_filename)
        if owner > best_owner:
            below, best, best_owner = best, (frame.f_code.co_filename, frame.f_lineno), owner
            if owner is Owner.USER:
                break
    return Site(*best, *below) if below[1] else Site(*best)
