"""Arrays that stay on disk, and are read a few rows at a time."""

import math
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from gradsight.errors import GradsightError
from gradsight.loading import limits
from gradsight.loading.messages import reading, truncated

CHUNK_BYTES = 4 * 2**20


class Array(Protocol):
    """What a reader returns. A NumPy array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


def whole(array: Array) -> np.ndarray:
    return array[np.arange(array.shape[0])]


def chunks(array: Array) -> Iterator[np.ndarray]:
    step = max(1, CHUNK_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    for start in range(0, array.shape[0], step):
        yield array[np.arange(start, min(start + step, array.shape[0]))]


@dataclass(frozen=True)
class FileArray:
    """An array at an offset in a file. Each read maps the file anew, so pages already read do not stay resident."""

    file: Path | IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = False

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)[rows]
        with (
            reading(self.file if isinstance(self.file, Path) else "A temporary file"),
            self.file.open("rb") if isinstance(self.file, Path) else nullcontext(self.file) as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        ):
            return np.ndarray(self.shape, self.dtype, mapped, self.offset, order="F" if self.fortran else "C")[rows]

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.file, Path):
            return FileArray, (self.file, self.offset, self.shape, self.dtype, self.fortran)
        return np.asarray, (whole(self),)  # a temporary file has no name by which another process could open it


def array_in_file(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, fortran: bool = False) -> FileArray:
    limits.check_shape(path, shape)
    needed, size = offset + math.prod(shape) * dtype.itemsize, path.stat().st_size
    if size < needed:
        raise truncated(path, needed, size)
    return FileArray(path.resolve(), offset, shape, dtype, fortran)


def array_in_stream(
    path: Path, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, fortran: bool = False
) -> Array:
    """Unpack a compressed array once, so that its rows can be read in any order."""
    limits.check_shape(path, shape)
    needed = math.prod(shape) * dtype.itemsize
    if needed > CHUNK_BYTES:
        limits.check_unpacked(path, needed)
    spool = Spool(path)
    while spool.size < needed:
        if not (chunk := stream.read(min(CHUNK_BYTES, needed - spool.size))):
            raise truncated(path, needed, spool.size)
        spool.write(chunk)
    stream.read(1)  # the checksum is verified at the end of the stream
    return spool.array(shape, dtype, fortran)


class Spool:
    """Collects an array's bytes: in memory while they are few, then in a nameless file that no crash leaves behind."""

    def __init__(self, source: Path) -> None:
        self.size = 0
        self._source = source
        self._pending = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, content: bytes) -> None:
        self.size += len(content)
        self._pending += content
        if len(self._pending) > CHUNK_BYTES:
            self._flush()

    def array(self, shape: tuple[int, ...], dtype: np.dtype, fortran: bool = False) -> Array:
        if self._file is None:
            return np.frombuffer(self._pending, dtype).reshape(shape, order="F" if fortran else "C")
        self._flush()
        array = FileArray(self._file, 0, shape, dtype, fortran)
        weakref.finalize(array, self._file.close)
        return array

    def _flush(self) -> None:
        limits.check(self._source, self.size, limits.MAX_UNPACKED_BYTES, "bytes once unpacked", "Save it as .npy.")
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - closed with the array
            self._file.write(self._pending)
            self._file.flush()
        except OSError as error:
            raise GradsightError(
                f"Cannot unpack {self._source} in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR elsewhere."
            ) from error
        self._pending.clear()


class Changed:
    """`array`, with `change` applied to each batch as it is read."""

    def __init__(self, array: Array, change: Callable[[np.ndarray], np.ndarray]) -> None:
        self.array, self.change = array, change
        sample = change(array[np.arange(min(1, array.shape[0]))])
        self.shape, self.dtype = (array.shape[0], *sample.shape[1:]), sample.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.change(self.array[rows]) if len(rows) else np.empty((0, *self.shape[1:]), self.dtype)


class Joined:
    """Arrays with equal rows, one after another."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape, self.dtype = (int(self.starts[-1]), *parts[0].shape[1:]), parts[0].dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), *self.shape[1:]), self.dtype)
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        for owner in np.unique(owners):
            batch[owners == owner] = self.parts[owner][rows[owners == owner] - self.starts[owner]]
        return batch
