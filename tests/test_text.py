"""The kernels that read and print numbers, against Python's `float` and `repr`."""

import io
import math
import random
from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch

import sparsa
from sparsa.io import table
from sparsa.primitives.text import parse_lines, print_lines

BANNER = "%%MatrixMarket matrix coordinate real general\n"
SIZES = [3000, pytest.param(300_000, marks=pytest.mark.full)]


def doubles(count):
    """Any bits; ordinary, short and single-precision numbers; and the powers of two and ten with their neighbours."""
    rng = np.random.default_rng(count)
    normal = rng.standard_normal(count) * 10.0 ** rng.integers(-7, 24, count)
    edges = np.array([*(2.0**n for n in range(-1074, 1024)), *(float(f"1e{n}") for n in range(-323, 309)), 0, math.inf])
    bits = rng.integers(-(2**63), 2**63, count).view("d"), rng.integers(0, 5000, 200).view("d")
    parts = normal, normal.astype("f").astype("d"), normal.round(3), edges, -edges, np.nextafter(edges, 0)
    return np.concatenate([*bits, *parts, np.nextafter(edges, math.inf), [math.nan, -math.nan]]).tolist()


def parsed(words, is_real=True):
    records = parse_lines("\n".join(words), [], 1, is_real)
    return records and records[1][0].tolist()


def printed(values, dtype):
    return "".join(
        print_lines(torch.empty(0, len(values), dtype=torch.int32), torch.tensor(values, dtype=dtype)[:, None])
    )


@pytest.mark.parametrize("count", SIZES)
def test_doubles_print_as_repr(count):
    assert printed(values := doubles(count), torch.float64).split() == [*map(repr, values)]


def test_integers_print_and_parse():
    values = [sign * (10**n + step) for n in range(18) for step in (-1, 0, 1) for sign in (1, -1)]
    assert parsed(printed(values, torch.int64).split(), is_real=False) == values
    assert printed(extremes := [2**63 - 1, -(2**63), 10**18], torch.int64).split() == [*map(str, extremes)]
    assert parsed([str(2**64 + 1)], is_real=False) is None


@pytest.mark.parametrize("count", SIZES)
@pytest.mark.parametrize("spelling", ["%r", "%.18e", "%+.25E", "%.3g"])
def test_doubles_parse_as_float_does(count, spelling):
    words = [spelling % x for x in doubles(count) if x == 0 or 1e-307 < abs(x) < 1e308]
    assert [*map(repr, parsed(words))] == [repr(float(word)) for word in words]


@pytest.mark.parametrize("count", [300, pytest.param(20_000, marks=pytest.mark.full)])
def test_numbers_beside_a_tie_are_right_or_declined(count):
    rng, words = random.Random(0), ["1.7976931348623158e308", "1.7976931348623159e308", "2.2250738585072012e-308"]
    with localcontext(prec=800):
        for _ in range(count):
            x = math.ldexp(1 + rng.random(), rng.choice([rng.randrange(-1074, 1023), rng.randrange(45, 70)]))
            tie = (Decimal(x) + Decimal(math.nextafter(x, math.inf))) / 2
            words += [f"{tie:.{digits}e}" for digits in (16, 17, 18, 19, 30)]
    found = [parsed([word]) for word in words]
    assert all(number in (None, [float(word)]) for number, word in zip(found, words))
    assert found.count(None) < len(found) / 2


def _outcome(text):
    try:
        A = sparsa.read(io.StringIO(text), format="mtx")
    except ValueError as error:
        return str(error)
    return A.indices.tolist(), repr(A.values.tolist())


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.full)])
def test_damaged_lines_read_as_they_do_without_the_kernel(count, monkeypatch):
    rng, texts = random.Random(0), []
    for _ in range(count):
        field, body = rng.choice(
            [("real", "1 2 -1.5e3\n10 1 .25\n"), ("integer", "1 2 -15\n10 1 2\n"), ("pattern", "1 2\n10 1\n")]
        )
        for at in (rng.randrange(len(body)) for _ in range(rng.randint(1, 2))):
            body = body[:at] + rng.choice(["", *"019 \t\r\n+-.,eEdDx%\0é/:", "\r\n"]) + body[at + rng.randint(0, 1) :]
        texts.append(BANNER.replace("real", field) + "99 99 2\n" + body)
    outcomes = [*map(_outcome, texts)]
    monkeypatch.setattr(table, "parse_lines", lambda *_: None)
    assert outcomes == [*map(_outcome, texts)]


def test_stretches_of_plain_and_other_lines_join_up(monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_CHARACTERS", 100_000)
    A = sparsa.random((2**40, 50), nnz=70_000).double()
    A.values[30_000] = math.inf
    sparsa.write(file := io.StringIO(), A, format="mtx")
    lines = file.getvalue().splitlines(keepends=True)
    lines.insert(5000, "% a comment\n\n")
    B = sparsa.read(io.StringIO("".join(lines)), format="mtx")
    assert torch.equal(B.indices, A.indices) and torch.equal(B.values, A.values)
    lines[60_000] = "1 51 2.0\n"
    assert _outcome("".join(lines)).startswith("line 60002: index 51")
