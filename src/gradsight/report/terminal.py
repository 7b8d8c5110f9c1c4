"""Printing to a terminal, where users' text must stay text."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from gradsight.errors import GradsightWarning
from gradsight.escaping import printable

Advance = Callable[[str, int, int], None]
"""Takes what is being done, how much of it is done, and how much there is in all (0 if that is not known)."""

_SECONDS_BETWEEN_LOG_LINES = 10


def literal(text: object, style: str = "") -> Text:
    """Users' text for rich: neither markup nor escape sequences in it take effect."""
    return Text(printable(text), style=style)


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup in strings. Style with `literal` or `rich.text.Text`."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress(*, shown: bool = True) -> Iterator[Advance]:
    """A progress bar on stderr. Where that is no terminal, an occasional plain line."""
    screen = console(stderr=True)
    if not shown:
        yield lambda doing, done, total: None
    elif not screen.is_terminal:
        yield _log_lines(screen)
    else:
        what = TextColumn("{task.description}", markup=False)
        columns = SpinnerColumn(), what, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=None)
            yield lambda doing, done, total: bar.update(
                task, description=printable(doing), completed=done, total=total or None
            )


def _log_lines(screen: Console) -> Advance:
    last = -float("inf")

    def advance(doing: str, done: int, total: int) -> None:
        nonlocal last
        if monotonic() - last >= _SECONDS_BETWEEN_LOG_LINES or 0 < total == done:
            last = monotonic()
            screen.print(literal(f"{doing}: {done}/{total}" if total else doing), soft_wrap=True)

    return advance


@contextmanager
def plain_warnings(*, shown: bool = True) -> Iterator[None]:
    """Show each `GradsightWarning` as one line on stderr, without Python's file and source line."""
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *where: object, **more: object) -> None:
            if not issubclass(category, GradsightWarning):
                show_others(message, category, *where, **more)  # type: ignore[arg-type]
            elif shown:
                console(stderr=True).print(literal(f"Warning: {message}", "yellow"), soft_wrap=True)

        warnings.showwarning = show
        yield
