"""Reading an einsum equation, and choosing the order of its contractions."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

Labels = tuple[Hashable, ...]
Sizes = tuple[tuple[Hashable, int], ...]
Path = Sequence[Sequence[int]]
T = TypeVar("T")

_SMALL = 1 << 20  # elements; an intermediate of this size is never worth avoiding
_FEW_OPERANDS = 4  # so few are tried in every order


class Operand(NamedTuple):
    """What the cost of an operand depends on. A dense one has no `sparse_dim`."""

    labels: Labels
    sparse_dim: int | None
    nnz: float

    @property
    def sparse(self) -> Labels:
        return self.labels[: self.sparse_dim or 0]


class Step(NamedTuple):
    """Replace the operands at `inputs`, a sparse one first, by their contraction, which goes to the end of the list."""

    kind: str
    inputs: tuple[int, ...]
    labels: Labels


def _term_labels(term: str, ndim: int | None, ellipsis_dims: int, equation: str) -> Labels:
    before, ellipsis, after = term.partition("...")
    count = ellipsis_dims * bool(ellipsis) if ndim is None else ndim - len(before + after)
    if not all(letter.isalpha() for letter in before + after):
        raise ValueError(f"{term!r} in {equation!r} may hold only letters and one '...'")
    if count < 0 or (count and not ellipsis):
        raise ValueError(f"{term!r} in {equation!r} does not fit an operand with {ndim} dimensions")
    return (*before, *range(-count, 0), *after)


@functools.lru_cache(256)
def parse(equation: str, shapes: tuple[Sequence[int], ...]) -> tuple[tuple[Labels, ...], Labels, Sizes]:
    """The labels of each operand and of the result, and their sizes. A dimension that broadcasts matches nothing."""
    if not isinstance(equation, str):
        raise TypeError(f"the equation must be a string such as 'ij,jk->ik', not {type(equation).__name__}")
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(left.split(",")) != len(shapes):
        raise ValueError(f"{equation!r} names {len(left.split(','))} operands, but {len(shapes)} were given")
    terms = [_term_labels(term, len(shape), 0, equation) for term, shape in zip(left.split(","), shapes)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    out = _term_labels(right, None, max(sum(isinstance(label, int) for label in term) for term in terms), equation)
    sizes: dict[Hashable, int] = {}
    for term, shape in zip(terms, shapes):
        for label, size in zip(term, shape):
            if (size != 1 and sizes.get(label, 1) not in (1, size)) or size != shape[term.index(label)]:
                raise ValueError(
                    f"{'...' if isinstance(label, int) else label!r} in {equation!r} has different sizes "
                    f"in shapes {[tuple(s) for s in shapes]}"
                )
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    for label in out:
        if label not in sizes or out.count(label) > 1:
            raise ValueError(f"the result's {label!r} in {equation!r} must appear once there, and in some operand")
    terms = [
        tuple(label if size == sizes[label] else (n, label) for label, size in zip(*pair))
        for n, pair in enumerate(zip(terms, shapes))
    ]
    return tuple(terms), out, tuple({label: sizes.get(label, 1) for term in terms for label in term}.items())


def _cheapest(options: list[T], cost: Callable[[T], float], size: Callable[[T], float]) -> T:
    """The option of least cost, among those whose largest array is not far larger than it need be."""
    room = max(4 * min(map(size, options)), _SMALL)
    return min((option for option in options if size(option) <= room), key=cost)


class _Simulation:
    """Follows a path, choosing the kind of each step and adding up its work and the memory it writes."""

    def __init__(
        self, operands: Sequence[Operand], out: Labels, sizes: dict[Hashable, int], is_sparse: bool, path: Path
    ) -> None:
        self.live, self.out, self.sizes, self.is_sparse = dict(enumerate(operands)), out, sizes, is_sparse
        self.steps: list[Step] = []
        self.cost = self.peak = 0.0
        names = list(self.live)
        merged: dict[Any, Any] = {}  # a sampled step takes a third operand, which the path meets later
        for name, pair in enumerate((pair for pair in path if len(pair) == 2), len(operands)):
            inputs = [names.pop(position) for position in sorted(pair, reverse=True)]
            names.append(name)
            for side in range(2):
                while inputs[side] in merged:
                    inputs[side] = merged[inputs[side]]
            merged.update(dict.fromkeys(inputs[:1] if inputs[0] == inputs[1] else self._contract(name, *inputs), name))
            if inputs[0] == inputs[1]:
                self.live = {name if old == inputs[0] else old: operand for old, operand in self.live.items()}

    def _count(self, labels: Sequence[Hashable]) -> float:
        return math.prod(float(self.sizes[label]) for label in set(labels))

    def _needed(self, *inputs: int) -> Labels:
        """The labels of `inputs` that the result or another operand has, in the order of the result."""
        own = [label for name in inputs for label in self.live[name].labels]
        later = [
            *self.out,
            *(label for name, operand in self.live.items() if name not in inputs for label in operand.labels),
        ]
        return tuple(label for label in dict.fromkeys(later) if label in own)

    def _options(self, first: int, second: int) -> Iterator[tuple[float, str, tuple[int, ...], Operand]]:
        """The ways to contract two operands: the work, the kind, the inputs and the result of each."""
        a, b, inputs, needed = self.live[first], self.live[second], (first, second), self._needed(first, second)
        both = a.labels + b.labels
        if a.sparse_dim is None:
            yield self._count(both) / 8, "dense", inputs, Operand(needed, None, 0)  # dense kernels do more in a step
            for name, S in self.live.items():
                if S.sparse_dim is not None and set(S.sparse) & set(needed):
                    labels = S.labels + tuple(label for label in needed if label not in S.labels)
                    work = S.nnz * self._count([label for label in both + S.labels if label not in S.sparse])
                    yield work, "sampled", (name, *inputs), S._replace(labels=labels)
            return
        work = a.nnz * self._count([label for label in both if label not in a.sparse])
        if b.sparse_dim is not None:
            work *= b.nnz / max(self._count(b.sparse), 1)
            yield (
                8 * (work + a.nnz + b.nnz),
                "sparse",
                inputs,
                Operand(needed, len(needed), min(work, self._count(needed))),
            )
        elif set(a.labels) == set(needed):
            yield work, "scaled", inputs, a
        else:
            kept = tuple(label for label in needed if label in a.sparse)
            labels = kept + tuple(label for label in needed if label not in kept)
            if self.is_sparse or len(self.live) > 2:
                yield work + a.nnz, "hybrid", inputs, Operand(labels, len(kept), min(a.nnz, self._count(kept)))
            if not self.is_sparse or any(
                other.sparse_dim is not None for name, other in self.live.items() if name != first
            ):
                yield work, "product", inputs, Operand(needed, None, 0)

    def _contract(self, name: int, *pair: int) -> tuple[int, ...]:
        def size(option: tuple[float, str, tuple[int, ...], Operand]) -> float:
            result = option[3]
            return (1 if result.sparse_dim is None else result.nnz) * self._count(result.labels[len(result.sparse) :])

        options = self._options(*sorted(pair, key=lambda name: (self.live[name].sparse_dim is None, name)))
        best = _cheapest(list(options), lambda option: option[0] + 2 * size(option), size)
        work, kind, inputs, result = best
        self.cost, self.peak = self.cost + work + 2 * size(best), max(self.peak, size(best))
        self.steps.append(Step(kind, tuple(map(list(self.live).index, inputs)), result.labels))
        self.live = {**{old: operand for old, operand in self.live.items() if old not in inputs}, name: result}
        return inputs


def _paths(operands: Sequence[Operand], out: Labels, sizes: dict[Hashable, int]) -> Iterator[Path]:
    """opt_einsum's orders, for the true sizes and for sizes shrunk to the entries stored; and each kind first."""
    count = len(operands)
    by_kind = [sorted(range(count), key=lambda n: (operands[n].sparse_dim is None) == first) for first in (True, False)]
    for order in (*by_kind, *(itertools.permutations(range(count)) if count <= _FEW_OPERANDS else ())):
        names, path = list(range(count)), []
        for n in range(1, count):
            pair = order[0] if n == 1 else count + n - 2, order[n]
            path.append([names.index(name) for name in pair])
            names = [*(name for name in names if name not in pair), count + n - 1]
        yield path
    if count > 2:
        import opt_einsum

        shrunk = dict(sizes)
        for operand in operands:
            density = operand.nnz / max(math.prod(sizes[label] for label in operand.sparse), 1)
            for label in operand.sparse:
                shrunk[label] = min(shrunk[label], math.ceil(sizes[label] * density ** (1 / len(operand.sparse))))
        for model in (shrunk, sizes):
            yield opt_einsum.paths.auto([frozenset(operand.labels) for operand in operands], frozenset(out), model)


def is_sparse_by_default(sparse_labels: Sequence[Labels | None], out: Labels) -> bool:
    """Whether a result is sparse, given the sparse labels of each operand, or `None` for a dense one."""
    is_product = len(sparse_labels) > 1 and None not in sparse_labels
    return bool(out) and (is_product or any(labels is not None and set(labels) <= set(out) for labels in sparse_labels))


@functools.lru_cache(256)
def plan(operands: tuple[Operand, ...], out: Labels, sizes: Sizes, sparse: bool | None) -> tuple[list[Step], bool]:
    """The cheapest steps found, and whether the result is sparse."""
    stored = [operand for operand in operands if operand.sparse_dim is not None]
    if sparse and not stored:
        raise ValueError("sparse=True needs a sparse operand: convert the result with from_dense")
    if sparse is None:
        sparse = is_sparse_by_default([None if x.sparse_dim is None else x.sparse for x in operands], out)
    runs = [_Simulation(operands, out, dict(sizes), sparse, path) for path in _paths(operands, out, dict(sizes))]
    return _cheapest(runs, lambda run: run.cost, lambda run: run.peak).steps, sparse
