"""The manual is true: its Python runs, its links lead somewhere, and its command lines exist.

A ```python block is run, and a ```py block is not.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from gradsight.cli import build_app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SPAN = re.compile(r"`([^`]+)`")
COMMAND = re.compile(r"(?:^|\$ |-m |bin/)gradsight (?=[a-z-])(.*)")
FLAGS = {
    name: {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}
    for name, command in typer.main.get_command(build_app()).commands.items()
}
OTHER_PROGRAMS_FLAGS = {"--max-restarts", "--index-url", "--extra-index-url"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(text):
    return FENCE.sub("", text)


def program(text):
    """The Python blocks, each on the lines that it has in the page, so that a traceback points into the page."""
    code = ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(text, page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", SPAN.sub("", prose(text))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


def unknown_words(text):
    """Subcommands and flags that the text shows and the command lacks."""
    shell = "\n".join(block[2] for block in FENCE.finditer(text) if block[1] in ("sh", "bash", "console"))
    spans = [" ".join(span.split()) for span in SPAN.findall(prose(text))]
    for line in (*shell.replace("\\\n", " ").splitlines(), *spans):
        for command in filter(None, map(COMMAND.search, re.split(r" (?:&&|\|) ", line))):
            name, *words = shlex.split(command[1], comments=True)
            if name in FLAGS:
                yield from (f"{name} {flag}" for flag in flags_in(words) if flag not in FLAGS[name])
            elif name != "--help":
                yield name
    anywhere = OTHER_PROGRAMS_FLAGS.union(*FLAGS.values())
    yield from (flag for span in spans if span[:2] == "--" for flag in flags_in(span.split()) if flag not in anywhere)


def flags_in(words):
    return [match[1] for word in words if (match := re.match(r"\[?(--[\w-]+)", word))]


@each([page for page in PAGES if program(read(page))])
def test_python_blocks_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(program(read(page)), encoding="utf-8")
    # A process of its own, so that hooks, registrations and TensorFlow stay out of the other tests.
    done = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]


@each(PAGES)
def test_links_resolve(page):
    assert list(broken_links(read(page), page)) == []


@each(PAGES)
def test_command_lines_exist(page):
    assert list(unknown_words(read(page))) == []


def test_the_checks_catch_a_faulty_page():
    text = (
        "[a](chain.md#pointers) [b](chain.md#nowhere) [c](absent.md) [d](https://example.org) `f[0](x)`\n"
        "```sh\ngradsight train --demo \\\n  --eps 1  # --comment\ntorchrun --nnodes 2 -m gradsight trian\n```\n"
        "```py\nskipped\n```\n```python\nrun\n```\n"
        "Use `gradsight audit --workers 2`, `--no-guard` or `--no-such-flag N`.\n"
    )
    assert list(broken_links(text, ROOT / "docs" / "page.md")) == ["chain.md#nowhere", "absent.md"]
    assert list(unknown_words(text)) == ["train --eps", "trian", "audit --workers", "--no-such-flag"]
    assert program(text) == "\n" * text.splitlines().index("run") + "run\n"
