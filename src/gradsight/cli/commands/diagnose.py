"""``gradsight diagnose``."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

FAULT_FOUND = 1


def command(
    target: Annotated[
        str, typer.Argument(metavar="FILE.py:FUNCTION", help="A function, a module, or a class or factory of one.")
    ],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="One for each argument: a data file, FILE.py:NAME, numbers such as [1,2.5], or a shape such as 4x3.",
        ),
    ],
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="A safetensors, .pt or .pth file.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Take only the first N rows of each file.")] = None,
) -> None:
    """Name the lines at which a function's gradient breaks. Exits with code 1 if there are any."""
    from gradsight import diagnose, loading
    from gradsight.cli.arguments import read_argument
    from gradsight.intercept.seeding import seeded
    from gradsight.loading.code import running
    from gradsight.report.findings import print_findings
    from gradsight.report.terminal import plain_warnings

    with plain_warnings(shown=True), seeded(0):
        function = loading.load_object(target)
        if weights or _builds_a_model(function):
            function = loading.load_model(target, weights=weights).model
        arguments = [argument for text in inputs for argument in read_argument(text, limit)]
        with running(target):
            diagnosis = diagnose(function, *arguments)
    if diagnosis.ok:
        typer.echo(repr(diagnosis))
        return
    print_findings(diagnosis.findings)
    raise typer.Exit(FAULT_FOUND)


def _builds_a_model(function: Any) -> bool:
    if not inspect.isfunction(function):
        return isinstance(function, type)
    return not inspect.signature(function).parameters
