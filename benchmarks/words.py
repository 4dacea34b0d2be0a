"""The everyday words, against SciPy, torch.sparse and torch_scatter's way in plain torch.

A peer does the same work: where ours gives new values, so does the peer, and it does not write into its operand.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import sparsa
from benchmarks.sweep import SIZES, Operands, add_row


class WordOperands(Operands):
    """`P` and `Q` are masks, `R` has repeats and `T` is tridiagonal. `p`, `q` and `t` are SciPy's."""

    def __init__(self, nodes: int, edges: int, device: str) -> None:
        super().__init__(nodes, edges, device)
        self.p, self.q, self.side = self.M > 0, self.other > 0, math.isqrt(edges // 5)
        self.t = sp.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(self.side,) * 2, format="csr", dtype="f")
        self.P, self.Q, self.T = (sparsa.from_scipy(m).to(device) for m in (self.p, self.q, self.t))
        self.twice = self.indices[:, torch.randint(self.A.nnz, (self.A.nnz,), device=device)]
        self.R = sparsa.from_coo(self.twice, self.values, self.shape)
        self.both = self.M + self.M.T
        self.Both = sparsa.from_scipy(self.both).to(device)
        self.i, self.j = torch.randint(nodes, (2, nodes // 8), device=device).unique(dim=1)
        self.lines, self.new = self.i.unique(), self.v[: len(self.i)]
        self.pairs, self.p_rows = (np.array(self.i.cpu()), np.array(self.j.cpu())), self.P.indices[0]
        self.array, self.kept = self.v.cpu().numpy(), self.v > 0


def _scatter(o: WordOperands, values: Tensor, name: str, fill: float = 0, by: Tensor | None = None) -> Tensor:
    out, by = values.new_full((o.n,), fill), o.rows if by is None else by
    return out.scatter_add_(0, by, values) if name == "sum" else out.scatter_reduce_(0, by, values, name)


def _at(o: WordOperands, x: Tensor) -> Tensor:
    return x.index_select(0, o.rows)


def _stored_argmax(o: WordOperands) -> Tensor:
    is_top = o.values == _at(o, _scatter(o, o.values, "amax", -math.inf))
    found = _scatter(o, torch.where(is_top, o.cols, o.n), "amin", o.n)
    return found.masked_fill_(found == o.n, -1)


def _max(o: WordOperands) -> tuple[Tensor, Tensor]:
    """No row here is full, so a row's first gap wins unless some entry is positive."""
    top, ranks = _scatter(o, o.values, "amax"), torch.arange(o.A.nnz, device=o.device) - _at(o, o.arrays[0])
    found = _scatter(o, torch.where(o.values == _at(o, top), o.cols, o.n), "amin", o.n)
    return top, torch.where(top > 0, found, _scatter(o, (o.cols == ranks).long(), "sum"))


def _squares(o: WordOperands, count: Tensor | int) -> tuple[Tensor, Tensor]:
    mean = _scatter(o, o.values, "sum") / count
    return _scatter(o, (o.values - _at(o, mean)).square_(), "sum"), mean


def _var(o: WordOperands) -> Tensor:
    squares, mean = _squares(o, o.n)
    return (squares + mean.square() * (o.n - o.arrays[0].diff())) / (o.n - 1)


def _stored_var(o: WordOperands) -> Tensor:
    count = o.arrays[0].diff().clamp_(min=1)
    return _squares(o, count)[0] / count


def _lowered(o: WordOperands) -> tuple[Tensor, Tensor, Tensor]:
    top = _scatter(o, o.values, "amax", -math.inf)
    lowered = o.values - _at(o, top)
    return top, lowered, _scatter(o, lowered.exp(), "sum").log_()


def _logsumexp(o: WordOperands) -> Tensor:
    top, _, logs = _lowered(o)
    return (top + logs).clamp_(min=-1e4)


def _log_softmax(o: WordOperands) -> Tensor:
    _, lowered, logs = _lowered(o)
    return o.rebuilt(o.indices, lowered - _at(o, logs))


def _merged_max(o: WordOperands) -> Tensor:
    ids, ranks = (o.twice[0] * o.n + o.twice[1]).unique(return_inverse=True)
    values = o.values.new_empty(len(ids)).scatter_reduce_(0, ranks, o.values, "amax", include_self=False)
    return o.rebuilt([ids // o.n, ids % o.n], values)


def _compact(o: WordOperands) -> Tensor:
    is_used = torch.zeros(o.n, dtype=torch.bool, device=o.device).index_fill_(0, o.cols, True)
    ranks, kept = is_used.cumsum(0) - 1, is_used.nonzero()
    return o.rebuilt([o.rows, ranks.index_select(0, o.cols)], o.values, (o.n, len(kept)))


def _set_diagonal(o: WordOperands) -> Any:
    result = o.M.copy()
    result.setdiag(o.array)
    return result


def _assigned(A: Any, key: Any, value: Any) -> Any:
    if sp.issparse(A):
        A = A.copy()
        with warnings.catch_warnings(action="ignore"):
            A[key] = value
    else:
        A = A.detach()
        A[key] = value
    return A


def _without_rows(o: WordOperands) -> Tensor:
    return o.where(_at(o, torch.ones_like(o.kept).index_fill_(0, o.lines, False)))


def _with_data(M: Any, data: np.ndarray) -> Any:
    return sp.csr_array((data, M.indices, M.indptr), M.shape)


# The public names that a line covers: our call, torch's, and SciPy's.
WORDS: dict[str, tuple[Callable, Callable | None, Callable | None]] = {
    "__setitem__, one": (lambda o: _assigned(o.A, (5, 9), 2.0), None, lambda o: _assigned(o.M, (5, 9), 2.0)),
    "__setitem__, pairs": (
        lambda o: _assigned(o.A, (o.i, o.j), o.new),
        None,
        lambda o: _assigned(o.M, o.pairs, o.array[: len(o.i)]),
    ),
    "__setitem__, rows to 0": (lambda o: _assigned(o.A, o.lines, 0), _without_rows, None),
    "__setitem__, a block": (
        lambda o: _assigned(o.A, np.s_[: o.side, : o.side], o.T),
        None,
        lambda o: _assigned(o.M, np.s_[: o.side, : o.side], o.t),
    ),
    "__setitem__, a mask": (lambda o: _assigned(o.A, o.P, 1.0), None, lambda o: _assigned(o.M, o.p, 1.0)),
    "max min": (lambda o: tuple(o.A.max(1)), _max, None),
    "argmax argmin": (lambda o: o.A.argmax(1), lambda o: _max(o)[1], lambda o: o.M.argmax(1)),
    "argmax, all": (lambda o: o.A.argmax(), None, lambda o: np.int64(o.M.argmax())),
    "any all": (
        lambda o: o.P.any(1),
        lambda o: _scatter(o, o.P.values, "sum", by=o.p_rows),
        lambda o: o.p.count_nonzero(1) > 0,
    ),
    "count_nonzero": (
        lambda o: o.A.count_nonzero(0),
        lambda o: _scatter(o, o.values.bool().long(), "sum", by=o.cols),
        lambda o: o.M.count_nonzero(0),
    ),
    "var std": (lambda o: o.A.var(1), _var, None),
    "nonzero": (
        lambda o: o.holes.nonzero(),
        lambda o: o.indices.T[o.holes.values.nonzero()[:, 0]],
        lambda o: np.stack(_with_data(o.M, o.holes.values.numpy()).nonzero()).T,
    ),
    "where": (lambda o: o.A.where(o.Q, o.B), None, lambda o: o.M * o.q + (o.other - o.other * o.q)),
    "masked_fill": (
        lambda o: o.A.masked_fill(o.kept, 0),
        lambda o: torch.sparse_csr_tensor(*o.arrays[:2], o.values.masked_fill(o.kept[o.cols], 0), o.shape),
        lambda o: _with_data(o.M, np.where(o.kept.numpy()[o.M.indices], 0, o.M.data)),
    ),
    "__and__": (lambda o: o.P & o.Q, None, lambda o: o.p * o.q),
    "__or__": (lambda o: o.P | o.Q, None, lambda o: o.p + o.q),
    "__xor__": (lambda o: o.P ^ o.Q, None, lambda o: o.p != o.q),
    "mH": (lambda o: o.A.mH, lambda o: o.csr.mH, lambda o: o.M.T.conj(copy=False)),
    "int": (lambda o: o.A.int(), lambda o: o.csr.int(), lambda o: o.M.astype("i")),
    "log_softmax": (lambda o: o.A.log_softmax(1), _log_softmax, None),
    "reduce, logsumexp": (lambda o: o.A.reduce("logsumexp", 1).clamp_(min=-1e4), _logsumexp, None),
    "reduce, var": (lambda o: o.A.reduce("var", 1), _stored_var, None),
    "reduce, argmax": (lambda o: o.A.reduce("argmax", 1), _stored_argmax, None),
    "reduce, count": (
        lambda o: o.A.reduce("count", 0),
        lambda o: o.cols.bincount(minlength=o.n),
        lambda o: np.bincount(o.M.indices, minlength=o.n),
    ),
    "diags": (
        lambda o: sparsa.diags([o.v[1:], o.v, o.v[1:]], [-1, 0, 1]),
        lambda o: torch.sparse.spdiags(torch.stack([o.v.roll(-1), o.v, o.v]), torch.tensor([-1, 0, 1]), o.shape),
        lambda o: sp.diags_array([o.array[1:], o.array, o.array[1:]], offsets=[-1, 0, 1], format="csr"),
    ),
    "eye, offset": (
        lambda o: sparsa.eye(o.n, k=1, device=o.device),
        None,
        lambda o: sp.eye_array(o.n, k=1, dtype="f", format="csr"),
    ),
    "bmat": (
        lambda o: sparsa.bmat([[o.A, o.B], [o.B, None]]),
        None,
        lambda o: sp.block_array([[o.M, o.other], [o.other, None]]),
    ),
    "kronsum": (lambda o: sparsa.kronsum(o.T, o.T), None, lambda o: sp.kronsum(o.t, o.t, "csr")),
    "with_diagonal": (lambda o: o.A.with_diagonal(o.v), None, _set_diagonal),
    "is_symmetric": (
        lambda o: torch.tensor(o.Both.is_symmetric()),
        None,
        lambda o: np.bool_((o.both != o.both.T).nnz == 0),
    ),
    "coalesce, max": (lambda o: o.R.coalesce("max"), _merged_max, None),
    "has_repeats": (
        lambda o: torch.tensor(o.R.has_repeats()),
        lambda o: torch.tensor(len((o.twice[0] * o.n + o.twice[1]).unique()) < o.A.nnz),
        lambda o: np.bool_(sp.csr_array((o.values.numpy(), o.twice.numpy()), o.shape).nnz < o.A.nnz),
    ),
    "compact": (
        lambda o: o.A.compact(1)[0],
        _compact,
        lambda o: o.M[:, np.flatnonzero(np.bincount(o.M.indices))],
    ),
    "sddmm, vectors": (
        lambda o: sparsa.sddmm(o.A, o.v, o.v).values,
        lambda o: o.values * _at(o, o.v) * o.v.index_select(0, o.cols),
        None,
    ),
    "matmul, a NumPy vector": (
        lambda o: o.A @ o.array,
        lambda o: o.csr @ torch.from_numpy(o.array),
        lambda o: o.M @ o.array,
    ),
}


for _size in SIZES:
    add_row("Everyday words", _size, WORDS, WordOperands, target=1.5)
