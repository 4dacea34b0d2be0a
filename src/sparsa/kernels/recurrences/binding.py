"""Steps and the sparse product, bound to their operands on any device."""

import functools
from collections.abc import Callable
from typing import Protocol, cast

from torch import Tensor

from sparsa.kernels.backends import backend_name, load, product_kernels
from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import empty, packed
from sparsa.kernels.records import Launch, Sizes, Types
from sparsa.kernels.recurrences.state import Map, State, Step, Variables

Total = Callable[[Tensor], Tensor]  # adds up the parts of a sum that several processes hold


def dot(a: Tensor, b: Tensor, total: Total | None = None) -> Tensor:
    """`Σ conj(a) * b` down each column of each item, as `(items, 1, columns)`."""
    sums = (a.conj() * b).sum(1, keepdim=True)
    return sums if total is None else total(sums)


class _Eager:
    """The `State` whose attributes are the tensors themselves."""

    _variables: Variables

    def __init__(self, variables: Variables, total: Total | None) -> None:
        maps = {name: map.mul if isinstance(map, Tensor) else map for name, map in variables.maps.items()}
        vars(self).update(maps, _variables=variables, dot=functools.partial(dot, total=total))

    def _holder(self, name: str) -> dict[str, Tensor]:
        return self._variables.vectors if name in self._variables.vectors else self._variables.scalars

    def __getattr__(self, name: str) -> Tensor:
        return self._holder(name)[name]

    def __setattr__(self, name: str, value: Tensor) -> None:
        self._holder(name)[name] = value


class _Tuned(Protocol):
    """What `kernels.cpu.recurrences` offers."""

    def bind(self, step: Step, variables: Variables, /) -> Callable[[int], None]: ...
    def strip_product(self, rows: Rows, values: Tensor, /) -> Launch | None: ...


def _cpu() -> _Tuned:
    return load("cpu.recurrences")


def repeating(step: Step, variables: Variables, total: Total | None = None) -> Callable[[int], None]:
    """A function that takes `step` so many times."""
    if total is None and backend_name(next(iter(variables.vectors.values()))) == "cpu":
        return _cpu().bind(step, variables)
    state = cast(State, _Eager(variables, total))

    def repeat(times: int) -> None:
        for _ in range(times):
            step(state)

    return repeat


def product_map(rows: Rows, values: Tensor, items: int, is_repeated: bool) -> Map:
    """The product with a coalesced matrix that has `items` blocks on its diagonal, as `rows` and their `values`.

    If it `is_repeated`, the values may be copied into a quicker layout, and vectors must be finite.
    """
    dtype, height = values.dtype, rows.count // items

    @functools.cache
    def launch(columns: int) -> Launch:
        if not rows.nnz:
            return lambda x, out: out.zero_()
        strips = is_repeated and columns == 1 and backend_name(values) == "cpu" and _cpu().strip_product(rows, values)
        return strips or functools.partial(
            product_kernels(values).spmm(rows, Sizes(columns), Types(dtype, dtype, dtype)), values
        )

    def product(x: Tensor, out: Tensor | None = None) -> Tensor:
        columns = x.shape[2]
        if out is None:
            x, out = packed(x), empty((items, height, columns), x)
        launch(columns)(x, out)
        return out

    return product


def sums_of_squares(x: Tensor, total: Total | None = None) -> Tensor:
    """`dot(x, x)`, which is real."""
    variables = Variables({"x": packed(x)}, {"sums": x.real.new_zeros(len(x), 1, x.shape[2])}, {})
    repeating(_square, variables, total)(1)
    return variables.scalars["sums"]


def _square(s: State) -> None:
    s.sums = s.dot(s.x, s.x).real
