"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gradsight.errors import GradsightError


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise GradsightError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
