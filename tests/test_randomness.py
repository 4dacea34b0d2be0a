"""The counter-based random numbers, in kernels and in plain torch."""

import pytest
import scipy.stats
import torch

from sparsa.kernels import randomness
from sparsa.kernels.cpu.randomness import random_below, random_unit, random_word, stream_of
from sparsa.kernels.cpu.runtime import Kernel


def _draw(row, seed, bounds, words, integers, units):
    stream = stream_of(seed, row)
    words[row], units[row] = random_word(stream, 0), random_unit(stream, 2)
    integers[row] = random_below(stream, 1, bounds[row])


def test_kernels_and_torch_draw_the_same_numbers():
    seed, bounds = randomness.draw_seed(), torch.tensor([1, 2, 7, 2**31, 3 * 2**61, 2**63 - 1]).repeat(200)
    words, integers, units = torch.empty_like(bounds), torch.empty_like(bounds), bounds.double()
    Kernel(_draw)(len(bounds), seed, bounds, words, integers, units)
    streams = randomness.stream_of(seed, torch.arange(len(bounds)))
    assert torch.equal(words, randomness.random_word(streams, 0))
    assert torch.equal(integers, randomness.random_below(streams, 1, bounds))
    assert torch.equal(units, randomness.random_unit(streams, 2))
    assert ((integers >= 0) & (integers < bounds)).all()


def test_a_stream_is_splitmix64():
    words = randomness.random_word(1234567, torch.arange(2)).tolist()
    assert words == [6457827717110365317, 3203168211198807973]


def test_draws_are_uniform_and_independent():
    streams = randomness.stream_of(0, torch.arange(40_000))
    first, second = (randomness.random_below(streams, draw, 6) for draw in range(2))
    # One word times this bound would reach every third number half as often again.
    thirds = randomness.random_below(streams, 0, 3 * 2**61) % 3
    for cells in (first * 6 + second, first[::2] * 6 + first[1::2], thirds):
        assert scipy.stats.chisquare(cells.bincount()).pvalue > 1e-3
    assert scipy.stats.kstest(randomness.random_unit(streams, 0), "uniform").pvalue > 1e-3


def test_a_seed_follows_its_generator():
    seeds = [randomness.draw_seed(torch.Generator().manual_seed(n)) for n in (1, 1, 2)]
    assert seeds[0] == seeds[1] != seeds[2]
    with pytest.raises(TypeError, match="generator must be"):
        randomness.draw_seed(3)
