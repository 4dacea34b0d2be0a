"""What a step works on."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor


class Map(Protocol):
    """A linear map of vectors `(items, rows, columns)`. It gives its result, in `out` if there is one."""

    def __call__(self, x: Tensor, out: Tensor | None = None, /) -> Tensor: ...


class State(Protocol):
    """The variables of a step as attributes, and its maps as methods.

    A step may use arithmetic, `<`, `>`, `&`, `|`, `real`, `conj`, `sqrt`, `abs` and `where`, and no branch on a value.
    A local name holds its value only up to the next map, or the next work on vectors that follows work on scalars.
    """

    def dot(self, a: Tensor, b: Tensor, /) -> Tensor:
        """`Σ conj(a) * b` down each column of each item."""

    def product(self, x: Tensor, /) -> Tensor: ...
    def adjoint(self, x: Tensor, /) -> Tensor: ...
    def precondition(self, x: Tensor, /) -> Tensor: ...
    def __getattr__(self, name: str) -> Tensor: ...
    def __setattr__(self, name: str, value: Tensor) -> None: ...


Step = Callable[[State], None]


class Variables(NamedTuple):
    """Contiguous tensors of one precision that share no memory. Steps write to them, or put others in their place."""

    vectors: dict[str, Tensor]  # (items, rows, columns)
    scalars: dict[str, Tensor]  # (items, 1, columns)
    maps: dict[str, Map | Tensor]  # a tensor is a diagonal, (items, rows, 1)
