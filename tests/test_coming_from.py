"""Evaluates both sides of each row of docs/coming-from.md, on a graph with repeats, loops and an empty row."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.csgraph
import scipy.sparse.linalg
import scipy.spatial
import torch
from support import dense

import sparsa

PAGE = (Path(__file__).parent.parent / "docs" / "coming-from.md").read_text()
N = 6
CHOICES = {
    "dim": (0, 1),
    "reduce": ("sum", "mean", "max", "min"),
    "u": [torch.arange(2.0, N + 2).view(shape) for shape in ((N,), (1, N), (N, 1))],
}


def _calls(section):
    """The pairs of calls in a section's table."""
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", PAGE.split(f"## {section}\n")[1].split("\n## ")[0], re.M)
    assert rows
    return [pair for row in rows for pair in zip(*(re.findall("`(.*?)`", cell) for cell in row), strict=True)]


def _operands(coalesced=False):
    """What the page's names stand for, in sparsa."""
    indices = torch.tensor([[3, 0, 1, 0, 3, 5, 2, 2, 0, 2, 5], [1, 2, 1, 2, 0, 4, 2, 5, 4, 2, 0]])
    A = sparsa.from_coo(indices, torch.randn(11), (N, N))
    A = A.coalesce() if coalesced else A
    (row, col), B, blocks = A.indices, sparsa.random((N, N), 0.3), A.with_blocksize((2, 3))
    shapes = {"X": (N, 3), "Y": (3, N), "D": (N, N), "Xs": (2, N, 3), "Xh": (N, 3, 2), "Yh": (3, N, 2), "v": N, "w": N}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {
        "A": A, "B": B, "S": A.coalesce(), "As": sparsa.stack([A, B]), "H": A.with_values(torch.randn(A.nnz, 2)),
        "indices": A.indices, "row": row, "col": col, "values": A.values, "src": torch.randn(A.nnz),
        "csr": A.csr(), "csc": A.csc(), "bsr": blocks.csr(), "bsc": blocks.csc(), "block": (2, 3),
        "n": N, "shape": (N, N), "larger": (N + 1, N + 2), "a": 1, "b": 4, "mask": A.values > 0,
        "i": torch.tensor([3, 0, 3]), "j": torch.tensor([1, 2, 4]), "batch": torch.tensor([0, 0, 0, 2, 3, 3]),
        "numbers": (((1,), (0,)), ((), ())), "f": lambda A, X: ((A @ X) ** 2).sum(), "torch": torch,
    }  # fmt: skip


def _outcome(code, names):
    """The value of an expression, or else what a statement leaves in `A`."""
    value = (eval if isinstance(ast.parse(code).body[0], ast.Expr) else exec)(code, names)
    return names["A"] if value is None else value


def _sides(there, their_names, here, our_names):
    """Both results, for each value of the option that the calls name."""
    our_names = {
        name: getattr(sparsa, name) for name in [*sparsa.__all__, "graph", "linalg", "matching"] if name in here
    } | our_names
    words = re.findall(r"(?<![.\w])\w+", here)
    choices = [{name: value} for name in CHOICES if name in words for value in CHOICES[name]]
    for choice in choices or [{}]:
        yield _outcome(there, their_names | choice), _outcome(here, our_names | choice)


def _check(expected, is_sparse, ours):
    assert isinstance(ours, sparsa.SparseTensor) == is_sparse
    ours, expected = torch.as_tensor(dense(ours)), torch.as_tensor(expected)
    torch.testing.assert_close(ours, expected, check_dtype=ours.is_floating_point())


def _in_scipy(x):
    if isinstance(x, sparsa.SparseTensor):
        return scipy.sparse.csr_array(x.to_dense().numpy()) if x.ndim == 2 else None
    return tuple(map(_in_scipy, x)) if isinstance(x, tuple) else x.numpy().copy() if isinstance(x, torch.Tensor) else x


def _scipy_rows():
    """Solvers take seconds to compile."""
    is_slow = re.compile(r"linalg|graph").search
    return [pytest.param(*pair, marks=[pytest.mark.full] if is_slow(pair[1]) else []) for pair in _calls("SciPy")]


@pytest.mark.parametrize(("there", "here"), _scipy_rows())
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_scipy(there, here):
    ours = {name: x.double() if getattr(x, "dtype", 0) == torch.float32 else x for name, x in _operands(True).items()}
    A = ours["A"]
    ours |= {"csr": A.csr(), "csc": A.csc(), "G": A.abs(), "P": A @ A.T + sparsa.eye(N), "k": 1}
    theirs = vars(scipy.sparse) | {name: _in_scipy(x) for name, x in ours.items()}
    theirs |= {"KDTree": scipy.spatial.KDTree, "linear_sum_assignment": scipy.optimize.linear_sum_assignment}
    for results in _sides(there, theirs, here, ours):
        for expected, actual in zip(*results, strict=True) if isinstance(results[0], tuple) else [results]:
            is_sparse = scipy.sparse.issparse(expected)
            _check(expected.toarray() if is_sparse else np.array(expected), is_sparse, actual)


@pytest.mark.parametrize(("there", "here"), _calls("pygmtools"))
@pytest.mark.full
def test_pygmtools(there, here, monkeypatch):
    pygmtools, K = pytest.importorskip("pygmtools"), torch.rand(12, 12)
    monkeypatch.setattr(pygmtools, "BACKEND", "pytorch")
    ours = _operands() | {"K": sparsa.from_dense(K + K.T), "n1": 3, "n2": 4}
    theirs = vars(pygmtools) | ours | {"K": (K + K.T).view(3, 4, 3, 4).permute(1, 0, 3, 2).reshape(12, 12)}
    for expected, actual in _sides(there, theirs, here, ours):
        _check(expected, False, actual)


@pytest.mark.parametrize(("there", "here"), _calls("torch.sparse"))
def test_torch(there, here):
    ours = _operands()
    theirs = {
        name: torch.sparse_coo_tensor(x.indices, x.values.clone(), x.shape) if hasattr(x, "pattern") else x
        for name, x in ours.items()
    }
    theirs["S"] = theirs["S"].to_sparse_csr()
    for expected, actual in _sides(there, vars(torch) | theirs, here, ours):
        is_sparse = getattr(expected, "layout", torch.strided) != torch.strided
        if is_sparse:
            assert actual.dense_dim == expected.dense_dim()
        _check(expected.to_dense() if is_sparse else expected, is_sparse, actual)


@pytest.mark.parametrize(("there", "here"), _calls("PyG"))
def test_pyg(there, here):
    pyg, ours = pytest.importorskip("torch_geometric"), _operands()
    A = ours["A"] = ours["A"].with_values(ours["values"].abs())
    graphs = [A, ours["B"][:4, :4]]
    theirs = {
        "edge_index": A.indices.flip(0), "edge_weight": A.values, "Batch": pyg.data.Batch,
        "graphs": [pyg.data.Data(None, G.indices.flip(0), G.values, num_nodes=len(G)) for G in graphs],
    }  # fmt: skip
    theirs = vars(pyg.nn) | vars(pyg.utils) | vars(pyg.nn.conv.gcn_conv) | ours | theirs
    for expected, actual in _sides(there, theirs, here, ours | {"graphs": graphs}):
        is_graph = not isinstance(expected, torch.Tensor)
        if is_graph:
            edges, weights = expected if isinstance(expected, tuple) else (expected.edge_index, expected.edge_attr)
            assert actual.nnz == len(weights) or "graph." in here  # one side merges parallel edges
            expected = pyg.utils.to_dense_adj(edges, None, weights, len(actual))[0].T
        _check(expected, is_graph, actual)


@pytest.mark.parametrize("weights", [None, [1, 2, 3, 4, 5, 6, 7.0], [1, 2, 0, 4, 5, 6, 7.0]], ids=str)
def test_the_gcn_recipe_equals_gcnconv_with_self_loops(weights):
    conv, x = pytest.importorskip("torch_geometric.nn").GCNConv(3, 2), torch.randn(5, 3, requires_grad=True)
    edge_index = torch.tensor([[0, 0, 3, 1, 2, 2, 3], [1, 1, 3, 1, 1, 0, 2]])  # nodes 1 and 3 have loops, and 4 no edge
    weights = weights and torch.tensor(weights)
    A = sparsa.from_coo(edge_index.flip(0), weights, (5, 5))
    results = sparsa.graph.normalize(A, self_loops=True) @ conv.lin(x) + conv.bias, conv(x, edge_index, weights)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), x)) for out in results))


@pytest.mark.parametrize(("there", "here"), _calls("JAX sparse"))
@pytest.mark.full
def test_jax(there, here):
    jax, ours = pytest.importorskip("jax"), _operands()
    from jax.experimental import sparse

    def converted(x):
        if isinstance(x, sparsa.SparseTensor):
            return sparse.BCOO((converted(x.values), converted(x.indices.T)), shape=tuple(x.shape))
        return jax.numpy.asarray(x.numpy()) if isinstance(x, torch.Tensor) else x

    theirs = vars(sparse) | {name: converted(x) for name, x in ours.items()} | {"jax": jax}
    theirs["As"] = sparse.bcoo_update_layout(theirs["As"], n_batch=1, on_inefficient=None)
    for expected, actual in _sides(there, theirs, here, ours):
        is_sparse = isinstance(expected, sparse.BCOO)
        if is_sparse:
            assert actual.dense_dim == expected.n_dense
        _check(np.array(expected.todense() if is_sparse else expected), is_sparse, actual)


class Formulas:
    """What the calls of DGL and torch_sparse, which need compiling, mean in dense torch."""

    def __init__(self, operands):
        self.row, self.col, self.values = operands["row"], operands["col"], operands["values"]

    def holding(self, values, keep=slice(None)):
        where = self.row[keep], self.col[keep]
        return values.new_zeros(N, N, *values.shape[1:]).index_put(where, values[keep], accumulate=True)

    def over(self, name, dim, terms=None):
        """Over the stored entries, with 0 for none."""
        terms, name = self.values if terms is None else terms, {"max": "amax", "min": "amin"}.get(name, name)
        index = (self.col, self.row)[dim].view(-1, *[1] * (terms.ndim - 1)).expand_as(terms)
        return terms.new_zeros(N, *terms.shape[1:]).scatter_reduce(0, index, terms, name, include_self=False)

    def softmax(self, dim):
        return self.holding(self.values.exp() / self.over("sum", dim, self.values.exp())[(self.col, self.row)[dim]])

    def with_vector(self, function, values, u):
        at = u.flatten()[self.row if u.shape == (N, 1) else self.col]
        return self.holding(function(values, at if values.ndim == 1 else at[:, None]))


SPARSE, DENSE = True, False
# A call there, as whether it is sparse and its formula. `A`, `B` and `H` are dense in these, and `h` is `H.values`.
MEANINGS = {
    "SparseTensor(row=row, col=col, value=values, sparse_sizes=shape)": (SPARSE, "A"),
    "matmul(A, X, reduce)": (DENSE, "F.over(reduce, 1, values[:, None] * X[col])"),
    "A.t()": (SPARSE, "A.T"),
    'A.masked_select_nnz(mask, "coo")': (SPARSE, "F.holding(values, mask)"),
    "A.remove_diag()": (SPARSE, "A.fill_diagonal_(0)"),
    "A.set_diag(v)": (SPARSE, "A.diagonal_scatter(v)"),
    "A.get_diag()": (DENSE, "A.diagonal()"),
    "A[i, j]": (SPARSE, "A[i[:, None], j]"),
    "A[a]": (SPARSE, "A[a][None]"),
    "cat([A, B], dim)": (SPARSE, "torch.cat([A, B], dim)"),
    "cat([A, B], (0, 1))": (SPARSE, "torch.block_diag(A, B)"),
    "diag(v)": (SPARSE, "v.diag()"),
    "diag(X)": (SPARSE, "torch.eye(n)[..., None] * X"),
    "identity(shape)": (SPARSE, "torch.eye(n)"),
    "identity(shape, d=3)": (SPARSE, "torch.eye(n)[..., None].expand(n, n, 3)"),
    "A.is_symmetric()": (DENSE, "torch.equal(A, A.T)"),
    "A.has_duplicate()": (DENSE, "indices.unique(dim=1).shape != indices.shape"),
    "A.val": (DENSE, "values"),
    "A.indices()": (DENSE, "indices"),
    "spmm(A, X)": (DENSE, "A @ X"),
    "sddmm(A, X, Y)": (SPARSE, "A * (X @ Y)"),
    "sddmm(A, v, w)": (SPARSE, "A * v.outer(w)"),
    "bsddmm(H, Xh, Yh)": (SPARSE, "H * torch.einsum('ikh,kjh->ijh', Xh, Yh)"),
    "A.softmax(dim)": (SPARSE, "F.softmax(dim)"),
    "A.index_select(dim, i)": (SPARSE, "A.index_select(dim, i)"),
    "A.range_select(1, slice(a, b))": (SPARSE, "A[:, a:b]"),
    **dict.fromkeys(["spmatrix(indices, values, shape)", "from_coo(row, col, values, shape)"], (SPARSE, "A")),
    **dict.fromkeys(["from_csr(*csr, shape)", "from_csc(*csc, shape)"], (SPARSE, "A")),
    **dict.fromkeys(['A.set_value(src, "coo")', "val_like(A, src)"], (SPARSE, "F.holding(src)")),
    **dict.fromkeys(["A @ B", "spspmm(A, B)"], (SPARSE, "A @ B")),
    **dict.fromkeys(["A[a:b]", "A.range_select(0, slice(a, b))"], (SPARSE, "A[a:b]")),
    **dict.fromkeys(["bspmm(H, Xh)", "H @ Xh"], (DENSE, "torch.einsum('ijh,jfh->ifh', H, Xh)")),
    **{
        f"A.{start}{name}(dim)": (DENSE, f"F.over({name!r}, dim)")
        for start in ("", "s")
        for name in ("sum", "mean", "max", "min", "prod")
    },
    **{
        f"sp_{name}_v({tensor}, u)": (SPARSE, f"F.with_vector(torch.{name}, {values}, u)")
        for name in ("add", "mul", "div")
        for tensor, values in (("A", "values"), ("H", "h"))
    },
}


@pytest.mark.parametrize(
    ("there", "here", "coalesced"),
    [(*pair, True) for pair in _calls("torch_sparse")] + [(*pair, False) for pair in _calls("DGL sparse")],
)
def test_by_formula(there, here, coalesced):
    ours, (is_sparse, formula) = _operands(coalesced), MEANINGS[there]
    theirs = {name: dense(x) for name, x in ours.items()} | {"F": Formulas(ours), "h": ours["H"].values}
    for expected, actual in _sides(formula, theirs, here, ours):
        _check(expected, is_sparse, actual)
