import json
import random
import struct
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gradsight.chain as sy
from gradsight import GradsightError
from gradsight.chain.link import bottom, links_of

SAMPLE = Path(__file__).parent / "samples" / "chain_v1.bin"


def sample():
    return {
        "fixed": sy.LoggingTensor().on(sy.fix_prec(torch.tensor([1.5, -2.0]), requires_grad=True)),
        "large": sy.LargePrecisionTensor().of([10**30, 0.5]),
        "plain": [sy.tag(torch.nn.Parameter(torch.ones(2)), "#w"), torch.tensor(True), (None, 2**70, slice(1), ...)],
    }


def framed(structure, blobs=b"", version=1):
    text = structure if isinstance(structure, bytes) else json.dumps(structure).encode()
    return struct.pack("<4sHI", b"GSCH", version, len(text)) + text + blobs


def test_version_1_opens():
    value = sy.deserialize(SAMPLE.read_bytes())
    assert (
        repr(value["fixed"]) == "Wrapper>LoggingTensor>AutogradTensor>FixedPrecisionTensor>tensor([  98304, -131072])"
    )
    assert value["large"].exact() == [10**30, Fraction(1, 2)]
    assert value["plain"][0].tags == {"#w"} and value["plain"][2] == (None, 2**70, slice(1), ...)


def test_newer_version_is_refused():
    with pytest.raises(GradsightError, match=r"format 2.*Upgrade"):
        sy.deserialize(framed(1, version=2))


def test_ids_nesting_and_gradients_are_kept():
    x = sample()["fixed"]
    (x * x).sum().backward()
    back = sy.deserialize(sy.serialize(x))
    assert [(type(a), a.id) for a in (*links_of(back), bottom(back))] == [
        (type(a), a.id) for a in (*links_of(x), bottom(x))
    ]
    assert back.grad.float_prec().child.child.tolist() == [3, -4]


def test_pointers(bob, alice):
    for x in (torch.ones(1).send(bob), torch.ones(1).send(bob, alice)):
        back = sy.deserialize(sy.serialize(x))
        assert repr(back) == repr(x)
        assert_close(back.get(), x.get())


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64]
)
def test_tensors_of_any_layout(dtype):
    x = torch.arange(12).reshape(3, 4).to(dtype)
    for view in (x, x.T, x[1, 2], x[:0], x[:1, 2], x[::2, 1:], x[0, :1].expand(3), x.conj()):
        assert_close(sy.deserialize(sy.serialize(view)), view)


def test_what_cannot_be_kept_is_refused():
    class Unregistered(sy.Link):
        pass

    with pytest.raises(GradsightError, match=r"sy\.register"):
        sy.serialize(Unregistered().on(torch.ones(1)))
    for value in (print, object(), torch.ones(2).to_sparse()):
        with pytest.raises(GradsightError, match="Cannot serialise"):
            sy.serialize(value)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x80\x04K\x01.",
        framed(b"[" * 100_000),
        framed(b'["list",' * 40 + b"1" + b"]" * 40),
        framed(["tensor", ["constant", "float32"], ["size", 2**40], False, False, None, None]),
        framed(["tensor", ["constant", "float32"], ["size", -1, -1], False, False, None, None], bytes(4)),
        framed(["link", "os.system", ["dict"], None, None]),
        framed(["link", "FixedPrecisionTensor", ["dict", "base", 2, "precision_fractional", 10**12], None, None]),
        framed(["record", "__import__", "os"]),
        framed(1, b"extra"),
    ],
    ids=range(10),
)
def test_malformed_bytes_are_refused(data):
    with pytest.raises(GradsightError):
        sy.deserialize(data)


def mutations(data, count, seed):
    """Damage to the bytes, and to the structure while it stays JSON."""
    draw, length = random.Random(seed), struct.unpack_from("<I", data, 6)[0]
    odd = [None, -1, 2**63, 1e400, "x", True, [], {}, ["list"], ["size", 0], ["constant", "..."], ["int", "f" * 99]]
    for _ in range(count // 2):
        damaged, at = bytearray(data), draw.randrange(len(data))
        damaged[at : at + draw.choice([0, 1, 1, 9, 9999])] = draw.randbytes(draw.choice([0, 1, 1, 4]))
        yield bytes(damaged)
        lists = [json.loads(data[10 : 10 + length])]
        for node in lists:
            lists.extend(part for part in node if isinstance(part, list))
        node = draw.choice(lists)
        node[draw.randrange(len(node))] = json.loads(json.dumps(draw.choice(draw.choice([odd, lists]))))
        yield framed(lists[0], data[10 + length :])


def test_fuzzed_bytes_decode_or_raise_the_librarys_error():
    refused = 0
    for data in mutations(SAMPLE.read_bytes(), 4000, seed=0):
        try:
            sy.deserialize(data)
        except GradsightError:
            refused += 1
    assert 2000 < refused < 4000
