"""One-line errors about other people's files and code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gradsight.errors import GradsightError


def listing(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def cause(error: BaseException) -> str:
    text = " ".join(str(error).split()).rstrip(".")
    text = text if len(text) <= 300 else f"{text[:300]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def truncated(path: Path | str, expected: int, found: int) -> GradsightError:
    return GradsightError(
        f"{path} is truncated: it needs {expected:,} bytes and has {found:,}. Copy or download it again."
    )


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Name the file in whatever its parser raises. Parsers of damaged files raise nearly every type."""
    try:
        yield
    except GradsightError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise GradsightError(f"Cannot read {path}: {error.strerror}.") from error
        raise GradsightError(f"{path} is truncated or damaged ({cause(error)}). Copy or save it again.") from error
