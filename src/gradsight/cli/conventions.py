"""What the commands have in common: exit codes, and how options are declared and lists are typed."""

from typing import Any

import typer

BELOW_THRESHOLD = 1
BAD_INPUT = 2
INTERRUPTED = 130


def option(panel: str | None, text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


def listed(text: str) -> list[str]:
    return text.replace(",", " ").split()
