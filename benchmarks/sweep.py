"""Every other public operation, on a tiny, a medium and a large input."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row

SIZES = {"tiny": (64, 300), "medium": (8192, 100_000), "large": (65_536, 1_000_000)}


class Operands:
    """One matrix in each library: `A` is ours, `coo` and `csr` are torch's, and `M` is SciPy's."""

    def __init__(self, nodes: int, edges: int, device: str) -> None:
        self.n, self.device, matrix = nodes, device, inputs.power_law(nodes, edges)
        self.A, self.csr = inputs.ours(matrix, device), peers.torch_csr(matrix, device, torch.int64)
        self.coo, self.M, self.shape = self.csr.to_sparse_coo(), matrix, matrix.shape
        (self.rows, self.cols), self.values, self.indices = self.A.indices, self.A.values, self.A.indices
        self.v, self.x = torch.randn(nodes, device=device), torch.randn(nodes, 32, device=device)
        self.arrays, self.keep = self.A.csr(), self.values > 0
        self.other = matrix[np.roll(np.arange(nodes), 1)]
        self.B, self.other_coo = inputs.ours(self.other, device), peers.torch_csr(self.other, device).to_sparse_coo()
        self.small = sp.csr_array(np.triu(np.ones((2, 2), "f")))
        self.S, self.sizes = inputs.ours(self.small, device), torch.full((nodes // 16,), 16, device=device)
        self.batch, self.coo_batch = sparsa.stack([self.A, self.B]), torch.stack([self.coo, self.other_coo]).coalesce()
        self.graph_of_node = torch.repeat_interleave(self.sizes)
        self.holes = self.A.with_values(self.values * self.keep)
        self.hybrid = self.A.with_values(torch.randn(self.A.nnz, 2, device=device))
        self.D = torch.randn(min(nodes // 2, 4096), min(nodes // 2, 4096), device=device)
        self.corner = self.A[: len(self.D), : len(self.D)]
        self.corner_coo = self.corner.to_torch().coalesce()

    def renewed(self, names: Iterable[str]) -> "Operands":
        """A copy in which those of our tensors that are among `names` have new patterns."""
        new, patterns = copy.copy(self), {}
        for name in names:
            if isinstance(A := vars(self).get(name), sparsa.SparseTensor):
                if id(A.pattern) not in patterns:
                    patterns[id(A.pattern)] = inputs.fresh(A)[0]
                setattr(new, name, patterns[id(A.pattern)].with_values(A.values))
        return new

    def rebuilt(self, indices: Any, values: torch.Tensor, shape: tuple | None = None) -> torch.Tensor:
        """For what torch.sparse lacks: the tensor that a user would assemble."""
        return torch.sparse_coo_tensor(torch.stack(list(indices)), values, shape or self.shape, check_invariants=False)

    def where(self, mask: torch.Tensor) -> torch.Tensor:
        return torch.sparse_coo_tensor(self.indices[:, mask], self.values[mask], self.shape, is_coalesced=True)


def _checked(build: Callable, *arguments: Any) -> torch.Tensor:
    """With the validation and the copy of the indices that ours makes too."""
    return build(*(x.clone() for x in arguments[:-2]), *arguments[-2:], check_invariants=True)


def _scipy_without_zeros(o: Operands) -> Any:
    result = sp.csr_array((o.holes.values.numpy(), o.M.indices, o.M.indptr), o.shape, copy=True)
    result.eliminate_zeros()
    return result


def _segment(o: Operands, name: str) -> torch.Tensor:
    return o.v.new_zeros(o.n).scatter_reduce_(0, o.rows, o.values, name, include_self=False)


def _pyg_pool(o: Operands) -> torch.Tensor:
    from torch_geometric.nn import global_mean_pool

    return global_mean_pool(o.x, o.graph_of_node, len(o.sizes))


# The public names that a line covers: our call, torch's, and SciPy's.
OPERATIONS: dict[str, tuple[Callable, Callable | None, Callable | None]] = {
    "from_csr": (
        lambda o: sparsa.from_csr(*o.arrays, o.shape),
        lambda o: _checked(torch.sparse_csr_tensor, *o.arrays, o.shape),
        None,
    ),
    "from_csc": (
        lambda o: sparsa.from_csc(*o.arrays, o.shape),
        lambda o: _checked(torch.sparse_csc_tensor, *o.arrays, o.shape),
        None,
    ),
    "from_torch Pattern": (
        lambda o: sparsa.from_torch(o.coo),
        lambda o: _checked(torch.sparse_coo_tensor, o.indices, o.values, o.shape),
        None,
    ),
    "from_scipy": (
        lambda o: sparsa.from_scipy(o.M),
        lambda o: _checked(
            torch.sparse_csr_tensor, *map(torch.from_numpy, (o.M.indptr, o.M.indices, o.M.data.copy())), o.shape
        ),
        None,
    ),
    "to_torch indices": (lambda o: o.A.to_torch(), lambda o: o.csr.to_sparse_coo(), None),
    "to_scipy": (
        lambda o: o.A.to_scipy(),
        lambda o: sp.csr_array(tuple(x.cpu().numpy() for x in o.arrays[::-1]), o.shape, copy=True),
        None,
    ),
    "csc": (lambda o: o.A.csc()[2], lambda o: o.csr.to_sparse_csc().values(), lambda o: o.M.tocsc().data),
    "diag": (
        lambda o: sparsa.diag(o.v),
        lambda o: torch.sparse.spdiags(o.v[None], torch.tensor([0]), o.shape),
        lambda o: sp.diags_array(o.v.numpy(), format="csr"),
    ),
    "eye": (
        lambda o: sparsa.eye(o.n, device=o.device),
        lambda o: o.rebuilt([torch.arange(o.n, device=o.device)] * 2, torch.ones_like(o.v)),
        lambda o: sp.eye_array(o.n, dtype="f", format="csr"),
    ),
    "random": (
        lambda o: torch.tensor(float(sparsa.random(o.shape, nnz=o.A.nnz, device=o.device).nnz)),
        None,
        lambda o: np.float32(sp.random_array(o.shape, density=o.A.nnz / o.n**2, format="csr", rng=0).nnz),
    ),
    "with_values": (lambda o: o.A.with_values(o.values), lambda o: torch.sparse_csr_tensor(*o.arrays, o.shape), None),
    "with_blocksize": (
        lambda o: o.A.with_blocksize(2),
        lambda o: o.csr.to_sparse_bsr((2, 2)),
        lambda o: o.M.tobsr((2, 2)),
    ),
    "with_dense_dim": (
        lambda o: o.hybrid.with_dense_dim(0),
        lambda o: o.rebuilt(
            [*o.indices.repeat_interleave(2, 1), torch.arange(2, device=o.device).repeat(o.A.nnz)],
            o.hybrid.values.flatten(),
            o.hybrid.shape,
        ),
        None,
    ),
    "drop_zeros": (lambda o: o.holes.drop_zeros(), lambda o: o.where(o.holes.values != 0), _scipy_without_zeros),
    "select_entries": (lambda o: o.A.select_entries(o.keep), lambda o: o.where(o.keep), None),
    "to bool long float double half bfloat16": (
        lambda o: o.A.double(),
        lambda o: o.csr.double(),
        lambda o: o.M.astype("d"),
    ),
    "clone": (lambda o: o.A.clone(), lambda o: o.csr.clone(), lambda o: o.M.copy()),
    "resize": (
        lambda o: o.A.resize((o.n + 1, o.n + 1)),
        lambda o: torch.sparse_coo_tensor(o.indices, o.values, (o.n + 1, o.n + 1)),
        None,
    ),
    "T t mT transpose permute": (lambda o: o.A.T, lambda o: o.csr.t(), lambda o: o.M.T),
    "reshape flatten": (
        lambda o: o.A.reshape(o.n // 2, -1),
        lambda o: o.rebuilt([o.rows >> 1, o.cols + (o.rows & 1) * o.n], o.values, (o.n // 2, 2 * o.n)),
        lambda o: o.M.reshape(o.n // 2, -1),
    ),
    "unsqueeze squeeze": (lambda o: o.A.unsqueeze(0), lambda o: o.coo.unsqueeze(0), None),
    "expand": (lambda o: o.A.expand(2, -1, -1), lambda o: torch.stack([o.coo, o.coo]), None),
    "flip": (lambda o: o.A.flip(0), lambda o: o.rebuilt([o.n - 1 - o.rows, o.cols], o.values), lambda o: o.M[::-1]),
    "diagonal": (
        lambda o: o.A.diagonal().to_dense(),
        lambda o: o.v.new_zeros(o.n).index_add_(0, o.rows, o.values * (o.rows == o.cols)),
        lambda o: o.M.diagonal(),
    ),
    "tril triu": (lambda o: o.A.tril(), lambda o: o.where(o.rows >= o.cols), lambda o: sp.tril(o.M)),
    "cat": (
        lambda o: sparsa.cat([o.A, o.B]),
        lambda o: torch.cat([o.coo, o.other_coo]),
        lambda o: sp.vstack([o.M, o.other]),
    ),
    "stack": (lambda o: sparsa.stack([o.A, o.B]), lambda o: torch.stack([o.coo, o.other_coo]), None),
    "unbind": (lambda o: o.batch.unbind(), lambda o: o.coo_batch.unbind(), None),
    "block_diag": (
        lambda o: sparsa.block_diag([o.A, o.B]),
        lambda o: o.rebuilt(
            torch.cat([o.indices, o.other_coo.indices() + o.n], 1),
            torch.cat([o.values, o.other_coo.values()]),
            (2 * o.n, 2 * o.n),
        ),
        lambda o: sp.block_diag([o.M, o.other]),
    ),
    "kron": (lambda o: sparsa.kron(o.A, o.S), None, lambda o: sp.kron(o.M, o.small, "csr")),
    "sub, one pattern": (
        lambda o: o.A - o.holes,
        lambda o: torch.sparse_csr_tensor(*o.arrays[:2], o.values - o.holes.values, o.shape),
        None,
    ),
    "mul, two patterns": (lambda o: o.A * o.B, lambda o: o.coo * o.other_coo, lambda o: o.M.multiply(o.other)),
    "mul, rows": (lambda o: o.A * o.v[:, None], lambda o: o.coo * o.v[:, None], lambda o: o.M * o.v.numpy()[:, None]),
    "div": (lambda o: o.A / 3, lambda o: o.coo / 3, lambda o: o.M / 3),
    "pow": (lambda o: o.A**2, lambda o: o.coo**2, lambda o: o.M.power(2)),
    "maximum minimum": (lambda o: o.A.maximum(o.B), None, lambda o: o.M.maximum(o.other)),
    "gt ge lt le eq ne": (lambda o: o.A > 0.5, None, lambda o: o.M > 0.5),
    "tanh apply": (lambda o: torch.tanh(o.A), lambda o: torch.tanh(o.csr), lambda o: o.M.tanh()),
    "mean": (lambda o: o.A.mean(1), lambda o: o.csr.sum(1, keepdim=True).to_dense() / o.n, lambda o: o.M.mean(1)),
    "amin": (
        lambda o: o.A.amin(0),
        lambda o: o.v.new_zeros(o.n).scatter_reduce_(0, o.cols, o.values, "amin"),
        lambda o: o.M.min(0),
    ),
    "reduce, mean": (lambda o: o.A.reduce("mean", 1), lambda o: _segment(o, "mean"), None),
    "prod": (lambda o: o.A.reduce("prod", 1), lambda o: _segment(o, "prod"), None),
    "sum, all": (lambda o: o.A.sum(), lambda o: o.csr.sum(), lambda o: o.M.sum()),
    "pool": (lambda o: sparsa.pool(o.x, o.sizes), _pyg_pool, None),
    "outer_sum": (
        lambda o: sparsa.outer_sum(o.A, o.v, o.v).values,
        lambda o: o.v.index_select(0, o.rows) + o.v.index_select(0, o.cols),
        None,
    ),
    "extract": (
        lambda o: sparsa.extract(o.corner, o.D),
        lambda o: o.D.sparse_mask(o.corner_coo),
        None,
    ),
    "count_stored": (
        lambda o: sparsa.count_stored(o.D, batch_dim=1),
        lambda o: torch.count_nonzero(o.D, 1),
        lambda o: np.count_nonzero(o.D.numpy(), 1),
    ),
    "X @ A": (lambda o: o.x.T @ o.A, lambda o: o.x.T @ o.csr, lambda o: o.x.T.numpy() @ o.M),
}

# Public names with no row, and why.
UNTIMED = {
    "reads or sets an attribute": """blocksize dense_dim dense_shape device dtype is_coalesced ndim nnz pattern
        requires_grad requires_grad_ shape size sparse_dim values detach cleared SparseTensor
        dim is_complex is_cuda is_floating_point is_meta item""",
    "a setting of the cache": "clear_cache set_cache_budget",
    "torch's copy of the arrays": "cpu cuda pin_memory copy_ share_memory_",
    "JAX's own conversions take the time": "from_jax to_jax",
    "an exception, a warning, an assertion or a picture": """ResultTooLargeError SparseEfficiencyError
        SparseEfficiencyWarning testing spy""",
    "torch's function on the values, like tanh": " ".join(sparsa.ops.arithmetic.entrywise.FUNCTIONS),
}


def add_row(name: str, size: str, operations: dict[str, tuple], kind: type[Operands], target: float) -> None:
    """A row with a contest for each line of a table such as `OPERATIONS`."""
    covered = " ".join(label.partition(",")[0] for label in operations)

    @row(f"{name}, {size}", target, target, covers=covered, again=(target, target))
    def contests(device: str) -> Iterator[Contest]:
        if SIZES[size][1] > inputs.LARGEST:
            return
        operands = kind(*SIZES[size], device)
        for label, (ours, *rivals) in operations.items():
            named = dict(zip(("torch", "SciPy") if device == "cpu" else ("torch",), rivals))
            calls = {name: lambda f=f: f(operands) for name, f in named.items() if f}
            yield Contest(label, ours, calls, lambda: (operands.renewed(ours.__code__.co_names),))


for _size in SIZES:
    add_row("Other operations", _size, OPERATIONS, Operands, target=3)
