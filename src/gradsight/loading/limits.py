"""Limits on size. Each is checked against a file's header, before anything is allocated."""

import math
import os
import shutil
import tempfile
from pathlib import Path

from gradsight.errors import GradsightError

MAX_EXAMPLES = 100_000_000
MAX_VALUES_PER_EXAMPLE = 500_000_000
MAX_IMAGE_PIXELS = 150_000_000
MAX_UNPACKED_BYTES = 2**40
MAX_BYTES_IN_MEMORY = 64 * 2**30
MAX_LINE_CHARACTERS = 64 * 2**20


def check(path: Path | str, amount: int, limit: int, unit: str, remedy: str) -> None:
    if amount > limit:
        raise GradsightError(f"{path} has {amount:,} {unit}, over the limit of {limit:,}. {remedy}")


def check_shape(path: Path | str, shape: tuple[int, ...]) -> None:
    if any(size < 0 for size in shape):
        raise GradsightError(f"{path} is damaged: it claims the shape {shape}.")
    check(path, shape[0] if shape else 1, MAX_EXAMPLES, "examples", "Split it into several files.")
    check(path, math.prod(shape[1:]), MAX_VALUES_PER_EXAMPLE, "values per example", "The first axis counts examples.")


def check_memory(path: Path | str, size: int, remedy: str = "Save it as safetensors, which is read in parts.") -> None:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    check(path, size, int(min(MAX_BYTES_IN_MEMORY, installed)), "bytes to hold in memory", remedy)


def check_unpacked(path: Path | str, size: int) -> None:
    check(path, size, MAX_UNPACKED_BYTES, "bytes once unpacked", "Save it without compression.")
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise GradsightError(
            f"{path} unpacks to {size:,} bytes, and {folder} has {free:,} free. "
            "Set TMPDIR to a larger disk, or save the file without compression."
        )
