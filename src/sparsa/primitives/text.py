"""Lines of indices and values, to and from text. It happens on the CPU, whatever the backend."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from sparsa.kernels.backends import text_kernels


def parse_lines(text: str, sizes: Sequence[int], width: int, is_real: bool) -> tuple[Tensor, Tensor] | None:
    """The indices `(dims, lines)` and values `(width, lines)`; `None` unless all lines are plain and in range."""
    return text_kernels().parse_lines(text, sizes, width, is_real)


def print_lines(indices: Tensor, values: Tensor) -> Iterator[str]:
    """The text, in pieces, of `(dims, lines)` indices and `(lines, width)` values in float64, int64 or complex128."""
    return text_kernels().print_lines(indices, values)
