"""Refusing a result that cannot fit, before any of it is allocated."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from gradsight.errors import GradsightError

_ALWAYS_FITS = 1 << 24
_COPIES = 2  # the chunks, and the tensor that they are joined into
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [float(1 << 40)]  # where the system tells nothing
    with suppress(AttributeError, ValueError, OSError):
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        limits += [int(kib) * 1024 for kib in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _amount(size: float) -> str:
    power = min(int(math.log10(max(size, 1)) // 3), 5)
    return f"{size / 1000**power:,.1f} {('bytes', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def require_room(what: str, shapes: Sequence[Sequence[int]], like: torch.Tensor) -> None:
    count = sum(math.prod(shape) for shape in shapes)
    size = count * like.element_size()
    if size > _ALWAYS_FITS and _COPIES * size > (free := free_bytes(like.device)):
        listed = " and ".join(str(tuple(shape)) for shape in shapes)
        raise GradsightError(
            f"The {what} of shape {listed} has {count:,} elements and takes {_amount(size)}. Building it needs twice "
            f"that, and {_amount(free)} of memory is free. Pass fewer points at once, or use batch_jacobian, "
            "batch_hessian or hvp, which store no derivatives across samples."
        )
