import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from gradsight import GradsightError
from gradsight.loading import load_data

X = np.array([[0.5, -1.25, 1200], [0.125, 3, 7.5], [2, 0, 1e-3], [4.5, 1, 2]], np.float32)
Y = [1, 0, 2, 1]
CLEAN = "a,b,c,label\n0.5,-1.25,1200,1\n0.125,3,7.5,0\n2,0,1e-3,2\n4.5,1,2,1\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.DataFrame(X, columns=list("abc")).assign(label=Y)

VARIANTS = {
    "clean": CLEAN,
    "title rows": "Results, final\nYear,2024\n,,,\n" + CLEAN,
    "padded title": "Results;;;\n;;;\n" + GERMAN,
    "semicolons": CLEAN.replace(",", ";"),
    "separator line": "sep=;\n" + GERMAN,
    "decimal commas": GERMAN,
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "grouped": GERMAN.replace("1200", "1.200,00").replace("-1,25", "\u22121,25"),
    "grouped, English": CLEAN.replace("1200", '"1,200"'),
    "grouped by spaces": GERMAN.replace("1200", "1\u202f200"),
    "tabs": GERMAN.replace(";", "\t"),
    "aligned": FRAME.to_string(index=False),
    "padded": CLEAN.replace(",", " , ").replace("label", "LABEL"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "footer": CLEAN + "Total,2.75,1209.5,4\n\nSource: our lab\n",
    "comments": "# made, by, a, script\n" + CLEAN.replace("\n2,", "\n# second half\n2,"),
    "two files joined": CLEAN.replace("\n2,", "\n\ufeffa,b,c,label\n2,"),
    "index": FRAME.to_csv(),
    "ids": FRAME.rename_axis("id").astype(float).to_csv(),
    "label first": FRAME[["label", *"abc"]].to_csv(index=False, quoting=1),
    "no header": CLEAN.partition("\n")[2],
    "numbered header": "0,1,2,3\n" + CLEAN.partition("\n")[2],
    "savetxt": "# " + CLEAN,
    "names": FRAME.assign(label=["bee", "ant", "cat", "Bee "]).to_csv(index=False),
    "spellings": FRAME.assign(label=["B\u00e9e.", "ant", "cat", "be\u0301e"]).to_csv(index=False),
    "remarks": FRAME.assign(remarks=["checked", "", "see above, twice", ""]).to_csv(index=False),
    "old Mac": CLEAN.replace("\n", "\r").rstrip(),
    "byte-order mark": FRAME[["label", *"abc"]].to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, unmarked": CLEAN.encode("utf-16-be"),
    "Windows-1252": ("Gr\u00f6\u00dfe" + CLEAN).encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
}


def read(content, **options):
    Path("a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_data("a.csv", **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_gives_the_clean_result(variant):
    examples = read(VARIANTS[variant])
    assert np.array_equal(examples.x[:], X) and examples.y.tolist() == Y


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-5], "line 5.*truncated"),
        (CLEAN.replace("7.5", ""), "line 3: column 'c' has no value"),
        (CLEAN.replace("7.5", "NaN"), "line 3: column 'c' has no value"),
        (CLEAN.replace("7.5", "1e99"), "line 3.*finite"),
        (CLEAN.replace("7.5", "7_5"), "line 3.*'7_5'"),
        (CLEAN.replace("0.5", "50%"), "line 2: column 'a' has '50%'"),
        (CLEAN.replace("7.5", "7,5"), "line 3.*decimal commas"),
        (CLEAN.replace("7.5,0", "7.5,O"), "line 3: the label 'O'"),
        (CLEAN.replace("7.5,0", "7.5,"), "line 3: the label ''"),
        (CLEAN.replace("\n2,", "\nSecond table\n2,"), "line 4.*between rows"),
        (GERMAN.replace("7,5", "7.5"), "line 3.*decimals"),
        ("a;label\n1,234;0\n5;1\n", "line 2: '1,234' could be 1234 or 1.234"),
        (CLEAN.replace("label", "kind"), "a, b, c, kind.*--labels"),
        (CLEAN.replace("c,", "class,"), "--labels"),
        ("0,0.5,1\n1,0.7,0\n", "no header.*--labels"),
        ("0.5,,1\n0.1,0.2,0\n0.3,0.4,1\n", "line 1"),
        ("0.5,1\n0.1,0.2,0\n0.3,0.4,1\n", "line 1"),
        ("a,b,label\n", "no rows"),
    ],
)
def test_what_cannot_be_read_for_certain_names_its_cause(content, message):
    with pytest.raises(GradsightError, match=message):
        read(content)


@pytest.mark.parametrize("labels", ["Kind", "last", "4"])
def test_choosing_the_label_column(labels):
    assert read(CLEAN.replace("label", "kind"), labels=labels).y.tolist() == Y


def test_no_labels():
    for content in (CLEAN, FRAME[list("abc")].to_csv(index=False)):
        examples = read(content, labels="none")
        assert examples.y is None and np.array_equal(examples.x[:], X)


@pytest.mark.parametrize("header", [True, False, [*map(str, range(64))]])
def test_rows_of_pixels_become_images(x, y, header):
    pixels = x[:, :1, :, :8]
    frame = pd.DataFrame(pixels.reshape(6, 64)).add_prefix("pixel")
    frame.insert(0, "label", y)
    examples = read(frame.to_csv(index=False, header=["label", *header] if isinstance(header, list) else header))
    assert torch.equal(examples.x[:], torch.tensor(pixels)) and examples.y.tolist() == y.tolist()


def test_the_limit_on_a_line(monkeypatch):
    monkeypatch.setattr("gradsight.loading.limits.MAX_LINE_CHARACTERS", 10)
    with pytest.raises(GradsightError, match="over the limit"):
        read(CLEAN)
