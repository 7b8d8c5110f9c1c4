"""Self-contained HTML pages: templates that escape what they are given, and pictures that need no other file."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from PIL import Image

from gradsight import __version__
from gradsight.storage import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with any colour vision can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#6b7280"

_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.parse_math": False,  # class names may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "svg.hashsalt": "gradsight",  # the same result gives the same page
}


@contextmanager
def new_figure(width: float = 8.0, height: float = 3.0) -> Iterator["Figure"]:
    """A figure in the pages' style, sized in inches. Draw it and call `inline_figure` inside the block.

    It leaves pyplot and the caller's matplotlib settings alone.
    """
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(width, height), layout="constrained")


def inline_figure(figure: "Figure") -> str:
    """The figure as an address for ``<img src>``."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _data_address("image/svg+xml", buffer)


def inline_pixels(pixels: np.ndarray) -> str:
    """A uint8 array of shape (H, W) or (H, W, 3) as an address for ``<img src>``."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format="PNG")
    return _data_address("image/png", buffer)


def write_page(path: Path, template: str, **context: object) -> None:
    """Render a file of ``templates/`` to `path`."""
    page = _environment().get_template(template).render(version=__version__, **context)
    write_atomically(path, page.encode(errors="backslashreplace"))


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}%"


def _data_address(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradsight.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment
