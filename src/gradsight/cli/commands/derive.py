"""``gradsight derive``."""

import contextlib
import importlib.util
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gradsight.errors import GradsightError


def _load(target: str) -> Any:
    file, _, name = target.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(f"derived_from_{path.stem}", path) if file and name else None
    if spec is None or spec.loader is None:
        raise GradsightError(f"Expected FILE.py:FUNCTION, not {target!r}.")
    if not path.is_file():
        raise GradsightError(f"There is no file {file!r}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is for the code alone
            spec.loader.exec_module(module)
    except Exception as error:
        raise GradsightError(f"Running {file!r} failed: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise GradsightError(f"{file!r} defines no {name!r}.")
    return getattr(module, name)


def command(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="The function. Its file is run.")],
    wrt: Annotated[str, typer.Option(help="Positions of the arguments, such as 0,2.")] = "0",
    mode: Annotated[str, typer.Option(help="grad, reverse (vjp) or forward (jvp).")] = "grad",
    rank: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=RANK", help="An argument's rank, 0 for a number. Gives leaner code."),
    ] = None,
) -> None:
    """Print the source of a function's derivative."""
    from gradsight import source

    makers = {"grad": source.grad, "reverse": source.vjp, "forward": source.jvp}
    if mode not in makers:
        raise GradsightError(f"--mode must be grad, reverse or forward, not {mode!r}.")
    pairs = [each.partition("=")[::2] for each in rank or ()]
    if not all(text.strip().isdecimal() for text in (*wrt.split(","), *(number for _, number in pairs))):
        raise GradsightError("--wrt takes positions such as 0,2, and --rank a name and a number such as x=1.")
    derivative = makers[mode](_load(target), tuple(map(int, wrt.split(","))))
    print(derivative.source_for({name: int(number) for name, number in pairs}), end="")
