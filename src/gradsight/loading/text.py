"""Text files as people save them: in any common encoding, with any spelling of numbers."""

import codecs
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradsight.errors import GradsightError
from gradsight.loading import limits
from gradsight.loading.files import first_bytes, open_unpacked
from gradsight.loading.messages import reading

MISSING = {"", "na", "n/a", "nan", "null", "?", "-", "#n/a", "<na>"}
_SPACES = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_TRUTH = {"true": 1.0, "false": 0.0}


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high.count(0) > 0.9 * len(high) > 1:
            return encoding
    return None


def is_text(start: bytes) -> bool:
    return not re.search(r"[\0-\x08\x0e-\x19]", start.decode(_wide_encoding(start) or "latin-1", "replace"))


def _windows_fallback(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return bytes(error.object[error.start : error.end]).decode("cp1252", "replace"), error.end


codecs.register_error("gradsight-cp1252", _windows_fallback)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, gzipped or not."""
    encoding = _wide_encoding(first_bytes(path))
    errors = "strict" if encoding else "gradsight-cp1252"
    with reading(path), io.TextIOWrapper(open_unpacked(path), encoding or "utf-8", errors) as file:
        while line := file.readline(limits.MAX_LINE_CHARACTERS + 1):
            if len(line) > limits.MAX_LINE_CHARACTERS:
                raise GradsightError(f"{path} has a line over the limit of {limits.MAX_LINE_CHARACTERS:,} characters.")
            yield line.lstrip("\ufeff").rstrip("\x1a")  # joined files have several byte-order marks


def lines_of(path: Path) -> list[str]:
    return [line.strip() for line in read_lines(path) if line.strip()]


def _bare(cell: str) -> str:
    return _SPACES.sub("", unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-"))


def parse_number(cell: str, decimal: str) -> float | None:
    """The finite number in `cell`, where `decimal` is the decimal mark and the other mark may group thousands."""
    whole, mark, fraction = _bare(cell).partition(decimal)
    group = "," if decimal == "." else "."
    if _GROUPED[group].fullmatch(whole):
        whole = whole.replace(group, "")
    if group in whole or not _NUMBER.fullmatch(text := whole + "." * len(mark) + fraction):
        return _TRUTH.get(cell.strip().lower())
    return value if math.isfinite(value := float(text)) else None


def is_number(cell: str) -> bool:
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def decimal_mark(rows: Iterable[tuple[int, list[str]]], delimiter: str, path: Path) -> str:
    """The mark that the first telling number uses. ``1,234`` does not tell."""
    doubt = None
    for line, cells in rows:
        if "." not in (joined := "".join(cells)) and "," not in joined:
            continue
        for cell in cells:
            point, comma = parse_number(cell, "."), parse_number(cell, ",")
            if (point is None) != (comma is None):
                return "," if point is None else "."
            # Only where semicolons separate the cells can a point be expected to group thousands.
            if point != comma and ("," in cell or delimiter == ";"):
                doubt = doubt or f"line {line}: {cell!r} could be {point:g} or {comma:g}"
    if doubt:
        raise GradsightError(f"{path}, {doubt}. Save it with commas between cells, decimal points, and no grouping.")
    return "."
