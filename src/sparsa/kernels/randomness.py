"""Counter-based random numbers in plain torch. `cpu/randomness.py` gives kernels the same numbers.

A call draws one *seed* from torch's generator. Each row or walk has a *stream*, and takes its draws by number, so no
number depends on the order of the work, on the threads or on the device. A stream is SplitMix64 from a hashed start.
"""

import torch
from torch import Tensor

from sparsa.torch_internals import empty_on_cpu, structural


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


GOLDEN = _signed(0x9E3779B97F4A7C15)
ROUNDS = (30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)), (31, 1)  # a shift and a factor each
_LOW_HALF, _SIGN = 2**32 - 1, -(2**63)


@structural
def draw_seed(generator: torch.Generator | None = None) -> int:
    """63 bits from `generator`, or from the one that `torch.manual_seed` sets."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, not {type(generator).__name__}")
    if generator is None:
        return int(empty_on_cpu((), (), torch.int64).random_())
    return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))


def _shifted(words: Tensor, places: int) -> Tensor:
    return (words >> places) & ((1 << 64 - places) - 1)


def _mixed(words: Tensor) -> Tensor:
    for places, factor in ROUNDS:
        words = (words ^ _shifted(words, places)) * factor
    return words


def _high_product(words: Tensor, bound: Tensor | int) -> Tensor:
    high, low = _shifted(words, 32), words & _LOW_HALF
    middle = high * (bound & _LOW_HALF) + _shifted(low * (bound & _LOW_HALF), 32)
    return high * (bound >> 32) + _shifted(middle, 32) + _shifted(low * (bound >> 32) + (middle & _LOW_HALF), 32)


def random_word(stream: Tensor | int, draw: Tensor | int) -> Tensor:
    """64 random bits, as int64, for each draw of each stream. They broadcast, and one at least is a tensor."""
    step = _signed((draw + 1) * GOLDEN % 2**64) if isinstance(draw, int) else (draw.long() + 1) * GOLDEN
    return _mixed(torch.as_tensor(stream + step))


def stream_of(seed: Tensor | int, index: Tensor | int) -> Tensor:
    """The stream of each row or walk. A stream serves as a seed in turn."""
    return random_word(seed, index)


def random_below(stream: Tensor | int, draw: Tensor | int, bound: Tensor | int) -> Tensor:
    """Uniform integers in `range(bound)`: a fraction of 128 bits times `bound`, so the bias is under 2⁻⁶⁴."""
    word, bound = random_word(stream, draw), bound if isinstance(bound, int) else bound.long()
    low = word * bound
    carries = (low + _high_product(_mixed(word + stream), bound)) ^ _SIGN < low ^ _SIGN
    return _high_product(word, bound) + carries


def random_unit(stream: Tensor | int, draw: Tensor | int) -> Tensor:
    """Uniform float64 numbers strictly between 0 and 1."""
    return (_shifted(random_word(stream, draw), 12).double() + 0.5) * 2.0**-52
