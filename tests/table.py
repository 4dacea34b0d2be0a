"""The operation table. A row gets the dense, gradient, dtype, transform and compile checks, on each kind of tensor."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from support import KINDS, Kind, Layers, make, numbers
from torch.nn import functional

import sparsa


class Row(NamedTuple):
    run: Callable  # of the tensor and the extra operands
    oracle: Callable | None = None  # of the tensor's `Info` and the dense operands; by default `run` on dense ones
    extras: Callable = lambda t: ()  # shapes of dense operands, and kinds of sparse ones
    only: str = ""  # "plain", "hybrid"
    dtypes: str = "all"  # or "ordered", "inexact", "real"
    maps: bool = True  # false if the result's shape depends on the entries, so that `sparsa.vmap` refuses it
    full_row: bool = False  # whether the tensor needs a row with no gaps for the result not to be all zeros


class Info:
    """What an oracle knows of the first operand."""

    def __init__(self, kind):
        *self.batch, self.n, self.m = kind.sparse
        self.kind, self.shape, self.channels = kind, (*kind.sparse, *kind.dense), kind.dense
        self.row, self.col = len(kind.sparse) - 2, len(kind.sparse) - 1

    def like(self, *sparse, dense=None):
        return Kind(sparse or self.kind.sparse, self.channels if dense is None else dense, nnz=11)

    def matrices(self, function):
        """`function` on the matrix dimensions."""
        return function(self.dense.movedim((self.row, self.col), (-2, -1))).movedim((-2, -1), (self.row, self.col))


def _softmax(scores, stored, dims):
    top = scores.masked_fill(~stored, -math.inf).detach().amax(dims, keepdim=True).nan_to_num(neginf=0)
    weights = (scores - top).masked_fill(~stored, -math.inf).exp()
    return weights / (weights.sum(dims, keepdim=True) + ~stored.any(dims, keepdim=True))


def _over_stored(name, terms, stored, dims):
    stored = stored.expand_as(terms)
    if name == "mean":
        return (terms * stored).sum(dims) / stored.sum(dims).clamp(min=1)
    if name == "prod":
        result = terms.masked_fill(~stored, 1).prod(dims[1]).prod(dims[0])
    else:
        loser = terms.detach().min() if name == "amax" else terms.detach().max()
        result = getattr(
            torch.where(stored, terms, loser - (name == "amax") * 2 + 1 if terms.is_floating_point() else loser), name
        )(dims)
    return result.masked_fill(~stored.any(dims), 0)


def _attention(t, q, k, v):
    layers, stored = (x if t.channels else x[..., None] for x in (t.layers, t.stored))
    scores = torch.einsum("...ihd,...jhd->...ijh", q, k) / math.sqrt(q.shape[-1]) + layers
    return torch.einsum("...ijh,...jhd->...ihd", _softmax(scores, stored.expand_as(scores), (0, -2)).sum(0), v)


def _aggregate(name):
    return Row(
        lambda A, X: sparsa.spmm(A, X, name),
        lambda t, X: _over_stored(name, t.layers[..., None] * X[..., None, :, :], t.stored[..., None], (0, -2)),
        lambda t: [(t.m, 3)],
        "plain",
        "inexact" if name == "mean" else "real",
    )


def _reduce(name):
    dtypes = {"mean": "inexact", "prod": "all"}.get(name, "ordered")
    return Row(
        lambda A: A.reduce(name, A.sparse_dim - 1),
        lambda t: _over_stored(name, t.layers, t.stored, (0, t.col + 1)),
        dtypes=dtypes,
    )


def _same(run):
    return Row(run, lambda t: t.dense)


def _kron(t, B):
    letters = "h" * len(t.channels)
    product = torch.einsum(f"...ij{letters},kl{letters}->...ikjl{letters}", t.dense, B)
    return product.reshape(*t.batch, t.n * 2, t.m * 3, *t.channels)


def _block_diag(t, B):
    later = (0, 0) * len(t.channels)
    return functional.pad(t.dense, (*later, 0, 2, 0, 3)) + functional.pad(B, (*later, t.m, 0, t.n, 0))


def _diagonal_of(x):
    return x.diagonal(0, -2, -1)


def _stored_only(name, t):
    """A reduction over the stored entries of each row."""
    dims, stored = (0, t.col + 1), t.stored.expand_as(t.layers)
    count, lowest = stored.sum(dims), t.layers.masked_fill(~stored, -math.inf)
    if name == "count":
        return count
    if name == "argmax":
        return lowest.amax(0).argmax(t.col).masked_fill(count == 0, -1)
    if name == "logsumexp":
        totals = lowest.exp().sum(dims)
        return (totals + (count == 0)).log().masked_fill(count == 0, -math.inf)
    mean = _over_stored("mean", t.layers, stored, dims)
    return _over_stored("mean", (t.layers - mean.unsqueeze(t.col)) ** 2, stored, dims)


def _log_softmax(t):
    totals = _stored_only("logsumexp", t).nan_to_num(neginf=0)
    return ((t.layers - totals.unsqueeze(t.col)) * t.stored).sum(0)


def _weighing(run, oracle=None, **options):
    """For a result with no gradient, which must broadcast against the tensor: it scales the tensor."""
    return Row(
        lambda A, *rest: A * run(A, *rest).to(A.dtype),
        oracle and (lambda t, *rest: t.dense * oracle(t, *rest).to(t.dense.dtype)),
        **options,
    )


def _assigning(key, extras=lambda t: (), value=None):
    def run(A, *given):
        A = A.clone()
        A[key] = given[0] if given else value
        return A

    return Row(run, extras=extras)


def _with_diagonal(t, d):
    lines = t.dense.movedim((t.row, t.col), (-2, -1))
    d = d.movedim(0, -1).expand(*lines.shape[:-2], -1)
    return lines.diagonal_scatter(d, 1, -2, -1).movedim((-2, -1), (t.row, t.col))


def _kronsum(t, B):
    A, letters = t.dense.narrow(t.col, 0, t.n), "h" * len(t.channels)
    first = torch.einsum(f"kl,...ij{letters}->...kilj{letters}", torch.eye(2, dtype=B.dtype), A)
    second = torch.einsum(f"kl{letters},ij->kilj{letters}", B, torch.eye(t.n, dtype=B.dtype))
    return (first + second).reshape(*t.batch, 2 * t.n, 2 * t.n, *t.channels)


def _square(A):
    return A[(*[slice(None)] * (A.sparse_dim - 1), slice(A.shape[A.sparse_dim - 2]))]


def _bmat(t, B):
    right = torch.cat([torch.zeros_like(B), B], t.row)
    return torch.cat([torch.cat([t.dense, t.dense], t.row), right], t.col)


def _bands(A, d):
    return A * sparsa.diags([d, 2, d[1:]], [0, 1, -1], (4, 6))


def _marks(A):
    """Ones at the entries, so that what is derived from them does not depend on the values."""
    return A.with_values(torch.ones(A.values.shape, dtype=torch.bool, device=A.device))


PICKS = [1, 0, 1, -1]
TABLE = {
    "to_dense": _same(lambda A: A.to_dense()),
    "coalesce": _same(lambda A: A.coalesce()),
    "clone": _same(lambda A: A.clone()),
    "unblock": _same(lambda A: A.with_blocksize(None)),
    "block": _same(lambda A: A.with_blocksize((4, 2))),
    "sparser": _same(lambda A: A.with_dense_dim(0)),
    "denser": _same(lambda A: A.with_dense_dim(A.dense_dim + 1)),
    "resize": Row(
        lambda A: A.resize([size + 1 for size in A.shape]), lambda t: functional.pad(t.dense, (0, 1) * len(t.shape))
    ),
    "mT": Row(lambda A: A.mT, lambda t: t.dense.transpose(t.row, t.col)),
    "mH": Row(lambda A: A.mH, lambda t: t.dense.transpose(t.row, t.col).conj()),
    "transpose": Row(lambda A: A.transpose(0, -1)),
    "permute": Row(lambda A: A.permute(*range(1, A.ndim), 0)),
    "reshape": Row(lambda A: A.reshape(3, -1, 2)),
    "flatten": Row(lambda A: A.flatten(0, 1)),
    "unsqueeze": Row(lambda A: A.unsqueeze(1).unsqueeze(-1)),
    "squeeze": Row(lambda A: A[:1].squeeze(0)),
    "expand": Row(lambda A: A.unsqueeze(1).expand(2, -1, 3, *A.shape[1:])),
    "flip": Row(lambda A: A.flip(0, -1)),
    "item": Row(lambda A: A[1]),
    "slices": Row(lambda A: A[1:, ::2]),
    "last": Row(lambda A: A[..., None, 1], full_row=True),
    "picks": Row(lambda A: A[PICKS]),
    "pairs": Row(lambda A: A[PICKS, [0, 1, 0, 2]]),
    "index_select": Row(lambda A: A.index_select(-1, torch.tensor([1, 1, 0]))),
    "unbind": Row(lambda A: A.unbind(1)[2]),
    "diagonal": Row(lambda A: A.diagonal(1), lambda t: t.dense.diagonal(1, t.row, t.col).movedim(-1, t.row)),
    "tril": Row(lambda A: A.tril(), lambda t: t.matrices(torch.tril)),
    "triu": Row(lambda A: A.triu(-1), lambda t: t.matrices(lambda x: x.triu(-1))),
    "cat": Row(lambda A, B: torch.cat([A, B, A], 1), extras=lambda t: [t.like()]),
    "cat_last": Row(lambda A, B: torch.cat([A, B], -1), extras=lambda t: [t.like()]),
    "stack": Row(lambda A, B: torch.stack([A, B]), extras=lambda t: [t.like()]),
    "stack_last": Row(lambda A, B: torch.stack([A, B], -1), extras=lambda t: [t.like()]),
    "block_diag": Row(lambda A, B: sparsa.block_diag([A, B]), _block_diag, lambda t: [t.like(*t.batch, 3, 2)]),
    "kron": Row(sparsa.kron, _kron, lambda t: [t.like(2, 3)]),
    "kronsum": Row(lambda A, B: sparsa.kronsum(_square(A), B), _kronsum, lambda t: [t.like(2, 2)], full_row=True),
    "bmat": Row(lambda A, B: sparsa.bmat([[A, None], [A, B]]), _bmat, lambda t: [t.like(*t.batch, t.n, 2)]),
    "diags": Row(
        _bands,
        lambda t, d: t.dense * functional.pad(d.diag() + d[1:].diag(-1), (0, 2)) + 2 * t.dense.triu(1).tril(1),
        lambda t: [(4,)],
        "plain",
        full_row=True,
    ),
    "with_diagonal": Row(lambda A, d: A.with_diagonal(d, 1), _with_diagonal, lambda t: [(t.n, *t.channels)]),
    "assign_zero": _assigning((1, slice(1, None)), value=0),
    "assign_number": _assigning((-1, 2), value=2),
    "assign_dense": _assigning(([1, 0], slice(1, 3)), lambda t: [(2, 2, *t.shape[2:])]),
    "assign_sparse": _assigning((slice(1), ...), lambda t: [t.like(1, *t.kind.sparse[1:])]),
    "assign_last": _assigning((..., 1), lambda t: [t.shape[-2:-1]]),
    "coalesce_mean": Row(
        lambda A: A.coalesce("mean"), lambda t: t.dense / t.stored.sum(0).clamp(min=1), dtypes="inexact"
    ),
    "compact": Row(
        lambda A: A.compact(1)[0],
        lambda t: t.dense[:, t.stored[0].transpose(0, 1).flatten(1).any(1)],
        maps=False,
    ),
    "nonzero": _weighing(
        lambda A: _marks(A).nonzero().sum() % 7 + 1, lambda t: t.stored[0].nonzero().sum() % 7 + 1, maps=False
    ),
    "where": Row(lambda A, B: torch.where(A > 0.1, A, B), extras=lambda t: [t.like()], dtypes="real", full_row=True),
    "where_dense": Row(
        lambda A, B: A.where(torch.arange(A.shape[-1], device=A.device) % 2 == 0, B), extras=lambda t: [t.like()]
    ),
    "masked_fill": Row(lambda A, B: (A + B).masked_fill(B < -0.1, 3), extras=lambda t: [t.like()], dtypes="real"),
    "logic": Row(
        lambda A, B: (A + B) * (((A != 0) | (B != 0)) ^ ((A > 0) & (B > 0))),
        None,
        lambda t: [t.like()],
        dtypes="ordered",
    ),
    "add": Row(lambda A, B: A + B, extras=lambda t: [t.like()]),
    "add_itself": Row(lambda A: A + A),
    "add_broadcast": Row(lambda A, B: B + A, extras=lambda t: [t.like(2, *[1] * len(t.batch), 1, t.m)]),
    "sub_dense": Row(lambda A, X: X - A, extras=lambda t: [t.shape], dtypes="inexact"),
    "mul": Row(lambda A, B: A * B, extras=lambda t: [t.like()]),
    "mul_itself": Row(lambda A: A * A),
    "mul_broadcast": Row(lambda A, B: A * B, extras=lambda t: [t.like(2, *[1] * len(t.batch), t.n, 1)]),
    "scale_rows": Row(lambda A, X: X * A, extras=lambda t: [(t.n, *[1] * (1 + len(t.channels)))]),
    "scale_up": Row(lambda A, X: A * X, extras=lambda t: [(2, *t.shape)]),
    "scale": Row(lambda A: 2.5 * A / 3),
    "div": Row(lambda A, X: A / (X * X + 1), extras=lambda t: [t.shape[-1:]], dtypes="real"),
    "pow": Row(lambda A: A**2),
    "neg": Row(lambda A: -A, dtypes="inexact"),
    "tanh": Row(torch.tanh),
    "relu": Row(torch.relu, dtypes="real"),
    "clamp": Row(lambda A: A.clamp(-0.5, 0.75), dtypes="real"),
    "maximum": Row(lambda A, B: torch.maximum(A, B), extras=lambda t: [t.like()], dtypes="ordered"),
    "sum": Row(lambda A: A.sum()),
    "sum_first": Row(lambda A: A.sum(0)),
    "sum_last": Row(lambda A: A.sum(-1, keepdim=True)),
    "sum_sparse": Row(lambda A: A.sum(1, sparse=True), lambda t: t.dense.sum(1)),
    "mean": Row(lambda A: A.mean((0, -1)), dtypes="inexact"),
    "amax": Row(lambda A: A.amax(1), dtypes="ordered"),
    "amin": Row(lambda A: A.amin((0, -1)), dtypes="ordered"),
    "max": Row(lambda A: A.max(1)[0], dtypes="ordered"),
    "min": Row(lambda A: torch.min(A, axis=-1, keepdim=True)[0], dtypes="ordered"),
    "argmax": _weighing(lambda A: A.argmax(1, keepdim=True) + 1, dtypes="ordered"),
    "argmin": _weighing(lambda A: A.argmin() % 5 + 1, dtypes="ordered"),
    "any": _weighing(lambda A: (A > 0).any(0, keepdim=True), dtypes="ordered"),
    "all": _weighing(lambda A: A.all(-1, keepdim=True) + 1, full_row=True),
    "count_nonzero": _weighing(lambda A: A.count_nonzero(0)),
    "var": Row(lambda A: A.var(1), dtypes="inexact"),
    "std": Row(lambda A: A.std((0, -1), correction=0), dtypes="inexact"),
    "prod": Row(lambda A: A.prod(-1), full_row=True),
    "prod_by_channel": Row(
        lambda A: A.prod(A.sparse_dim - 1),
        lambda t: t.dense.prod(t.col),
        only="hybrid",
        full_row=True,
    ),
    **{f"reduce_{name}": _reduce(name) for name in ("mean", "amax", "amin", "prod")},
    "softmax": Row(
        lambda A: A.softmax(A.sparse_dim - 1),
        lambda t: _softmax(t.layers, t.stored, (0, t.col + 1)).sum(0),
        dtypes="real",
    ),
    "log_softmax": Row(lambda A: A.log_softmax(A.sparse_dim - 1), _log_softmax, dtypes="real"),
    "reduce_var": Row(lambda A: A.reduce("var", A.sparse_dim - 1), lambda t: _stored_only("var", t), dtypes="real"),
    "reduce_logsumexp": Row(
        lambda A: A.reduce("logsumexp", A.sparse_dim - 1).nan_to_num(neginf=0),
        lambda t: _stored_only("logsumexp", t).nan_to_num(neginf=0),
        dtypes="real",
    ),
    **{
        f"reduce_{name}": _weighing(
            lambda A, name=name: A.reduce(name, A.sparse_dim - 1, keepdim=True) + 2,
            lambda t, name=name: _stored_only(name, t).unsqueeze(t.col) + 2,
            dtypes="real",
        )
        for name in ("argmax", "count")
    },
    "softmax_first": Row(lambda A: A.softmax(0), lambda t: _softmax(t.layers, t.stored, (0, 1)).sum(0), dtypes="real"),
    "matmul": Row(lambda A, X: A @ X, extras=lambda t: [(*t.batch, t.m, 3)], only="plain"),
    "matmul_broadcast": Row(lambda A, X: A @ X, extras=lambda t: [(2, *[1] * len(t.batch), t.m, 3)], only="plain"),
    "matvec": Row(lambda A, x: A @ x, extras=lambda t: [(t.m,)], only="plain"),
    "rmatmul": Row(lambda A, X: X @ A, extras=lambda t: [(3, t.n)], only="plain"),
    "vecmat": Row(lambda A, x: x @ A, extras=lambda t: [(t.n,)], only="plain"),
    "matmul_sparse": Row(
        lambda A, X: sparsa.matmul(A, X, sparse=True), lambda t, X: t.dense @ X, lambda t: [(t.m, 3)], "plain"
    ),
    "rmatmul_sparse": Row(
        lambda A, X: sparsa.matmul(X, A, sparse=True), lambda t, X: X @ t.dense, lambda t: [(3, t.n)], "plain"
    ),
    **{f"spmm_{name}": _aggregate(name) for name in ("mean", "amax", "amin")},
    "spspmm": Row(lambda A, B: A @ B, extras=lambda t: [t.like(*t.batch, t.m, 3)], only="plain"),
    "spspmm_broadcast": Row(lambda A, B: B @ A, extras=lambda t: [t.like(3, t.n)], only="plain"),
    "spspmm_masked": Row(
        lambda A, B: sparsa.spspmm(A, B, A),
        lambda t, B: t.dense @ B * t.stored.sum(0).to(B.dtype),
        lambda t: [t.like(t.m, t.m)],
        "plain",
    ),
    "diagonal_left": Row(
        lambda A, d: sparsa.diag(d, (5, 4)) @ A,
        lambda t, d: functional.pad(d[:, None] * t.dense, (0, 0, 0, 1)),
        lambda t: [(4,)],
        "plain",
    ),
    "diagonal_right": Row(
        lambda A, d: A @ sparsa.diag(d, (6, 3)), lambda t, d: t.dense[..., :3] * d, lambda t: [(3,)], "plain"
    ),
    "sddmm": Row(sparsa.sddmm, lambda t, X, Y: t.dense * (X @ Y), lambda t: [(*t.batch, t.n, 3), (3, t.m)], "plain"),
    "sddmm_vectors": Row(sparsa.sddmm, lambda t, x, y: t.dense * x.outer(y), lambda t: [(t.n,), (t.m,)], "plain"),
    "sddmm_broadcast": Row(
        sparsa.sddmm, lambda t, X, Y: t.dense * (X @ Y), lambda t: [(t.n, 3), (2, 1, 3, t.m)], "plain"
    ),
    "bspmm": Row(
        sparsa.bspmm, lambda t, X: torch.einsum("...ijh,jfh->...ifh", t.dense, X), lambda t: [(t.m, 3, 2)], "hybrid"
    ),
    "bspmv": Row(sparsa.bspmm, lambda t, X: (t.dense * X).sum(-2, dtype=X.dtype), lambda t: [(t.m, 2)], "hybrid"),
    "bsddmm": Row(
        sparsa.bsddmm,
        lambda t, X, Y: t.dense * torch.einsum("ikh,kjh->ijh", X, Y),
        lambda t: [(t.n, 3, 2), (3, t.m, 2)],
        "hybrid",
    ),
    "bspspmm": Row(
        sparsa.bspspmm,
        lambda t, B: torch.einsum("...ikh,kjh->...ijh", t.dense, B),
        lambda t: [t.like(t.m, 3)],
        "hybrid",
    ),
    "matmul_diag": Row(sparsa.matmul_diag, lambda t, X: _diagonal_of(t.dense @ X), lambda t: [(t.m, 3)], "plain"),
    "matmul_diag_sparse": Row(
        sparsa.matmul_diag, lambda t, B: _diagonal_of(t.dense @ B), lambda t: [t.like(t.m, 5)], "plain"
    ),
    "bilinear_diag": Row(
        sparsa.bilinear_diag, lambda t, D, B: _diagonal_of(t.dense @ D @ B), lambda t: [(t.m, 3), t.like(3, 4)], "plain"
    ),
    "attention": Row(
        sparsa.attention, _attention, lambda t: [(*t.batch, t.n, 2, 4), (t.m, 2, 4), (t.m, 2, 3)], dtypes="real"
    ),
    "outer_sum": Row(
        lambda A, u, v: sparsa.outer_sum(A, u, v).sum(-1),
        lambda t, u, v: (
            (u[..., None, :] + v[..., None, :, :]) * t.stored.sum(0).reshape(*t.kind.sparse, -1)[..., :1]
        ).sum(-1),
        lambda t: [(*t.batch, t.n, 3), (*t.batch, t.m, 3)],
        dtypes="inexact",
    ),
    "extract": Row(sparsa.extract, lambda t, D: D * t.stored[0], lambda t: [t.shape]),
    "dot_general": Row(
        lambda A, X: sparsa.dot_general(A, X, (((-1,), (0,)), ((0,), (2,)))),
        lambda t, X: torch.einsum("b...k,kfb->b...f", t.dense, X),
        lambda t: [(t.shape[-1], 3, t.shape[0])],
    ),
    "dot_general_sparse": Row(
        lambda A, B: sparsa.dot_general(A, B, (((0, 1), (1, 0)), ((), ()))),
        lambda t, B: torch.einsum("ij...,jik->...k", t.dense, B),
        lambda t: [t.like(t.shape[1], t.shape[0], 3, dense=())],
    ),
    "einsum": Row(
        lambda A, X, Y: torch.einsum("ij...,ik,jk->ij...", A, X, Y), extras=lambda t: [(t.shape[0], 3), (t.shape[1], 3)]
    ),
    "linear": Row(
        lambda A, x, b: functional.linear(x, A[0] if A.ndim > 2 else A, b),
        extras=lambda t: [(2, 3, t.m), (t.n,)],
        only="plain",
    ),
}


def _with_full_row(A, kind):
    """`A` after entries that fill its first row, in the order that `kind` asks for."""
    count = kind.sparse[-1] // (kind.block or (1, 1))[1]
    row = functional.pad(torch.arange(count)[None], (0, 0, A.sparse_dim - 1, 0))
    values = torch.cat([numbers((count, *A.values.shape[1:]), A.dtype), A.values])
    A = sparsa.from_coo(torch.cat([row, A.indices], 1), values, kind.sparse, blocksize=kind.block)
    return {"messy": lambda: A, "sorted": A.coalesce, "columns": lambda: A.T.coalesce().T}[kind.order]()


class Case:
    """A row on one kind of tensor, as two functions of the same dense inputs."""

    def __init__(self, name, kind, dtype=torch.float64):
        self.row, self.info = TABLE[name], Info(KINDS[kind])
        specs = [KINDS[kind], *self.row.extras(self.info)]
        self.operands = [make(spec, dtype) if isinstance(spec, Kind) else numbers(spec, dtype) for spec in specs]
        if self.row.full_row and KINDS[kind].nnz:
            self.operands[0] = _with_full_row(self.operands[0], KINDS[kind])
        self.layers = [Layers(x) if isinstance(x, sparsa.SparseTensor) else None for x in self.operands]
        self.inputs = tuple(x.values if layers else x for x, layers in zip(self.operands, self.layers))

    def result(self, *inputs):
        return self.row.run(
            *(x.with_values(v) if layers else v for x, layers, v in zip(self.operands, self.layers, inputs))
        )

    def run(self, *inputs):
        result = self.result(*inputs)
        return result if isinstance(result, torch.Tensor) and result.layout == torch.strided else result.to_dense()

    def oracle(self, *inputs):
        first, *others = (layers.dense(v) if layers else v for layers, v in zip(self.layers, inputs))
        if self.row.oracle is None:
            return self.row.run(first, *others)
        self.info.dense, self.info.layers, self.info.stored = first, self.layers[0].of(inputs[0]), self.layers[0].stored
        return self.row.oracle(self.info, *others)


def kinds_for(name):
    only = TABLE[name].only
    return [kind for kind, spec in KINDS.items() if not only or bool(spec.dense) == (only == "hybrid")]


ALL_CASES = [(name, kind) for name in TABLE for kind in kinds_for(name)]
# One hard kind for each row, for the checks that are slow.
HARD_CASES = [(name, "ragged" if TABLE[name].only == "plain" else "everything") for name in TABLE]
