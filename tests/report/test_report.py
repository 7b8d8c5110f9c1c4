"""What the page and the terminal show of a saved audit."""

import base64
import io
import warnings
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from rich.console import Console
from scipy.stats import binomtest

from gradsight import GradsightWarning
from gradsight.diagnosis.finding import Finding
from gradsight.report.audit import write_report
from gradsight.report.findings import print_findings
from gradsight.report.pictures import input_picture, signed_picture
from gradsight.report.summary import print_summary
from gradsight.report.terminal import plain_warnings, progress
from gradsight.robustness import load_result
from gradsight.robustness.outcome import Check
from gradsight.robustness.result import Excerpt
from gradsight.robustness.settings import spell_radius

SAVED = load_result(Path(__file__).parents[1] / "audit" / "version_1")
MARKUP = '"><script>$x_$ [red]{{ 1 }}\x1b[2J\u202e\udcff'


class Page(HTMLParser):
    def __init__(self, result, folder):
        super().__init__()
        self.tags, self.text = [], ""
        write_report(result, folder / "page.html")
        self.feed((folder / "page.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def printed(result):
    screen = Console(file=io.StringIO(), width=200)
    print_summary(result, screen, per_class=True)
    return screen.file.getvalue()


def pixels_of(address):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


def test_page_is_complete_and_self_contained(tmp_path):
    page = Page(SAVED, tmp_path)
    low, high = SAVED.interval(SAVED.robust_accuracy)
    for words in (
        "Repaired",
        f"at most {SAVED.robust_accuracy:.1%}",
        f"{SAVED.naive_accuracy:.1%}",
        f"{low:.1%} to {high:.1%}",
        "def quantise(x):",
        "Gradient before repair",
        "all zero",
        "bird",
    ):
        assert words in page.text
    addresses = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert len(addresses) > 24 and all(address.startswith("data:") for address in addresses)
    assert sum(attributes.get("class") == "culprit" for _, attributes in page.tags) == len(SAVED.findings)


def test_users_text_stays_text(tmp_path):
    result = replace(
        SAVED,
        model=MARKUP,
        data=MARKUP,
        classes=(MARKUP,) * 3,
        notes=(MARKUP,),
        warnings=(MARKUP,),
        repairs=(MARKUP,),
        checks=(Check(MARKUP, False, MARKUP),),
        findings=(Finding("cut", MARKUP, 1, MARKUP, MARKUP, MARKUP, MARKUP, 2, (MARKUP,)),),
        excerpts=(Excerpt(MARKUP, 1, (MARKUP,)),),
    )
    page = Page(result, tmp_path)
    assert "script" not in dict(page.tags) and page.text.count("<script>$x_$ [red]{{ 1 }}") > 12
    text = printed(result)
    assert text.count(r"[red]{{ 1 }}\x1b[2J\u202e\udcff") == text.count("<script>") > 12


def test_unresolved_without_a_plain_gradient(tmp_path):
    curve = tuple(replace(point, naive_accuracy=None) for point in SAVED.curve)
    exhibit = replace(SAVED.exhibit, plain_gradient=None)
    result = replace(SAVED, verdict="unresolved", naive_accuracy=None, curve=curve, exhibit=exhibit, excerpts=())
    for text in (Page(result, tmp_path).text, printed(result)):
        assert "cannot run" in text and "far lower" in text


@pytest.mark.parametrize(
    ("shape", "drawn"),
    [
        ((3, 4, 6), (4, 6, 3)),
        ((4, 6, 3), (4, 6, 3)),
        ((5, 4, 6), (4, 6)),
        ((7,), (1, 7)),
        ((3, 640, 480), (320, 240, 3)),
    ],
)
def test_pictures_of_any_input(shape, drawn):
    pixels = pixels_of(input_picture(torch.full(shape, 0.2), torch.tensor(-1), torch.tensor(1)))
    assert pixels.shape == drawn and (pixels == 153).all()


def test_tiny_gradients_show_their_signs():
    positive, zero, negative = pixels_of(signed_picture(torch.tensor([1e-40, 0, -1e-40])))[0].tolist()
    assert positive[0] > positive[2] and zero == [255] * 3 and negative[2] > negative[0]


@pytest.mark.parametrize("correct", [0, 1, 12, 24])
def test_interval_is_wilsons(correct):
    assert SAVED.interval(correct / 24) == pytest.approx(
        binomtest(correct, 24).proportion_ci(method="wilson"), abs=1e-6
    )


def test_radii_are_spelled_as_users_write_them():
    assert list(map(spell_radius, [8 / 255, 0.1, 0.2, 0, 3, 0.031])) == ["8/255", "0.1", "0.2", "0", "3", "0.031"]


def test_finding_is_printed_with_its_source_line(capsys):
    print_findings(
        [Finding("flat", __file__, 1, "round", "It is flat.", "Go round it.", parameters=tuple("abcdefghij"))]
    )
    text = capsys.readouterr().out
    assert __doc__ in text and "Go round it." in text and "and 2 more" in text


def test_progress_and_warnings_in_a_log(capsys):
    with progress() as advance, plain_warnings():
        for done in range(1001):
            advance("Working", done, 1000)
        warnings.warn("Take care.", GradsightWarning, stacklevel=1)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) < 20 and lines[-2:] == ["Working: 1000/1000", "Warning: Take care."]
