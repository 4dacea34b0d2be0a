"""The operation table on a GPU, or else on the stand-in. `test_gpu.py` runs this file in a process of its own."""

import contextlib

import pytest
import torch
from support import Kind, dense, make
from table import HARD_CASES, TABLE, Case

import sparsa
from gpu_check import checks, standin
from sparsa.kernels.backends import forced
from sparsa.ops.multiply.contraction import dense_einsum

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else standin.install()
# These check the caller's indices, or find anew how many entries there are, on every call.
SELECTIONS = {
    "squeeze",
    "item",
    "slices",
    "last",
    "picks",
    "pairs",
    "index_select",
    "unbind",
    "linear",
    "kronsum",
    "nonzero",
    "assign_zero",
    "assign_number",
    "assign_dense",
    "assign_sparse",
    "assign_last",
}


def _moved(case):
    case.operands = [x.to(DEVICE) for x in case.operands]
    return [x.to(DEVICE) for x in case.inputs]


@pytest.mark.parametrize(("name", "kind"), HARD_CASES)
def test_table(name, kind):
    case = Case(name, kind)
    inputs = [x.clone().requires_grad_() for x in case.inputs]
    expected = case.oracle(*inputs)
    weights = torch.randn_like(expected)
    expected = expected, *torch.autograd.grad(expected, inputs, weights, materialize_grads=True)
    inputs, weights = [x.requires_grad_() for x in _moved(case)], weights.to(DEVICE)
    for _ in range(2):
        with checks.waits(DEVICE) as found:
            actual = case.run(*inputs)
            actual = actual, *torch.autograd.grad(actual, inputs, weights, materialize_grads=True)
        assert all(x.device == DEVICE for x in actual)
        torch.testing.assert_close([x.cpu() for x in actual], expected)
    assert name in SELECTIONS or not found, "\n".join(found)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.int32, torch.complex128], ids=str)
@pytest.mark.parametrize(("name", "kind"), [case for case in HARD_CASES if TABLE[case[0]].dtypes == "all"])
def test_table_in_other_types(name, kind, dtype):
    case = Case(name, kind, dtype)
    expected, inputs = case.oracle(*case.inputs), _moved(case)
    torch.testing.assert_close(case.run(*inputs).cpu(), expected)
    with checks.waits(DEVICE) as found:
        case.run(*inputs)
    assert name in SELECTIONS or not found, "\n".join(found)


@pytest.mark.parametrize("check", [checks.new_graph, checks.loading])
def test_scenario(check):
    check(DEVICE)


def _on_device(*shape):
    return torch.randn(shape, dtype=torch.float64).to(DEVICE, non_blocking=True)


INDEX = torch.tensor([3, 0, 3]).to(DEVICE)
DERIVING = {
    "add": lambda A, B: A + B,
    "mul": lambda A, B: A * B,
    "matmul": lambda A, B: A @ B,
    "maximum": torch.maximum,
    "cat": lambda A, B: torch.cat([A, B], 1),
    "stack": lambda A, B: torch.stack([A, B]),
    "coalesce": lambda A, B: A.T.coalesce(),
    "rows": lambda A, B: A[INDEX],
    "columns": lambda A, B: A[:, INDEX],
    "slices": lambda A, B: A[1:4, ::2],
    "tril": lambda A, B: A.tril(),
    "reshape": lambda A, B: A.reshape(4, 9),
}
# These first merge each operand's repeats, which is a wait for each.
COALESCING = {"mul", "matmul", "maximum"}


@pytest.mark.parametrize("order", ["sorted", "messy"])
@pytest.mark.parametrize("name", DERIVING)
def test_deriving_a_pattern_waits_at_most_twice(name, order):
    operands = [make(Kind((6, 6), nnz=14, order=order)) for _ in range(2)]
    moved = [x.to(DEVICE) for x in operands]
    with checks.waits(DEVICE) as found:
        result = DERIVING[name](*moved)
    assert len(found) <= (4 if order == "messy" and name in COALESCING else 2), "\n".join(found)
    assert result.device == DEVICE
    with forced("reference"):
        torch.testing.assert_close(dense(result.cpu()), dense(DERIVING[name](*operands)))


def test_constructors_wait_at_most_twice():
    x = torch.randn(5, 7).relu()
    arrays = [part.to(DEVICE) for part in (x, x.to_sparse_csr().crow_indices(), x.nonzero()[:, 1], x[x > 0])]
    for build in (lambda: sparsa.from_dense(arrays[0]), lambda: sparsa.from_csr(*arrays[1:], x.shape)):
        with checks.waits(DEVICE) as found:
            A = build()
        assert len(found) <= 2, "\n".join(found)
        assert torch.equal(A.to_dense().cpu(), x)


WARM = {
    "apply": lambda A, x: A.apply(torch.sin),
    "compare": lambda A, x: A > 0,
    "add_eye": lambda A, x: A + sparsa.eye(6, dtype=A.dtype, device=DEVICE),
    "pool": lambda A, x: sparsa.pool(x, [2, 4]),
    "integers": lambda A, x: sparsa.einsum("ij,jk,kl->il", A.long(), x.long(), x.long().T),
}


@pytest.mark.parametrize("name", WARM)
def test_a_warm_call_does_not_wait(name):
    A, x = make(Kind((6, 6), nnz=14)).to(DEVICE), _on_device(6, 2)
    WARM[name](A, x)
    with checks.waits(DEVICE) as found:
        WARM[name](A, x)
    assert not found, "\n".join(found)


def test_dense_integer_factors_too_large_to_multiply_out():
    A, x, y = make(Kind((2, 300), nnz=50), torch.int64), *(torch.randint(-(2**20), 2**20, (300, 300)) for _ in range(2))
    actual = dense_einsum(("i", "k"), (x.to(DEVICE), ("i", "j")), (y.to(DEVICE), ("j", "k")))
    assert torch.equal(actual.cpu(), x @ y)
    assert torch.equal(
        sparsa.einsum("ij,ij,jk->k", A.to(DEVICE), x[:2].to(DEVICE), y.to(DEVICE)).cpu(), (dense(A) * x[:2]).sum(0) @ y
    )


def test_a_pruned_model():
    layer, x = torch.nn.Linear(4, 4, bias=False, dtype=torch.float64), _on_device(3, 4)
    layer.weight.data = torch.diag(torch.arange(1.0, 5)).double()
    saved = sparsa.nn.sparsify(layer.to(DEVICE)).state_dict()
    loaded = sparsa.nn.load_sparse(sparsa.nn.densify(layer), {key: each.cpu() for key, each in saved.items()})
    loaded(x).sum().backward()
    loaded.weight.rewire(sparsa.Pattern([[3, 0], [3, 1]], (4, 4)))
    assert loaded.weight.values.grad.device == DEVICE
    torch.testing.assert_close(loaded(x).cpu(), x.cpu() * torch.tensor([0, 0, 0, 4]))


def test_graphs_are_walked_drawn_from_and_built():
    A, x, graph = make(Kind((9, 9), nnz=30)), torch.randn(40, 3, dtype=torch.float64), sparsa.graph
    A, clouds = A.with_values(A.values.abs()), torch.arange(40) % 3

    def results(device):
        B, points, ids = A.to(device), x.to(device, copy=True).requires_grad_(), clouds.to(device)
        torch.manual_seed(0)
        near = graph.knn(points, 3, batch_x=ids)
        found = [graph.random_walk(B, [0, 1, 2], 4), graph.negative_samples(B, rows=ids), graph.connected_components(B)]
        found += [graph.normalize(B, self_loops=True), graph.laplacian(B), B.keep_largest(2, 1), near]
        found += [graph.radius(points, 1), *torch.autograd.grad(near.sum(), points)]
        assert all(each.device == B.device for each in found)
        return [dense(each.cpu()) for each in found]

    torch.testing.assert_close(results(DEVICE), results("cpu"))
    walks = graph.random_walk(A.to(DEVICE), range(9), 3, p=1e6, q=1e6, weighted=True).cpu()
    assert ((dense(A) + torch.eye(9))[walks[:, :-1], walks[:, 1:]] > 0).all()
    assert not dense(A)[tuple(graph.negative_samples(A.to(DEVICE), 9).cpu())].any()


def test_mixed_devices_are_refused():
    A, x = make(Kind((4, 6))).to(DEVICE), torch.ones(6, dtype=torch.float64)
    with pytest.raises(ValueError, match="cpu"):
        A @ x
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([A.values, x])
    with checks.waits(DEVICE) as found:
        A.values[A.values > 0].sum().item()
    assert len(found) == 2


def _chain(n):
    return sparsa.diags([-1.0, 2.01, -1.0], [-1, 0, 1], (n, n)).double()


@pytest.fixture
def quick_products():
    """Triton's interpreter is too slow for hundreds of products."""
    with contextlib.nullcontext() if DEVICE.type == "cuda" else forced("reference"):
        yield


@pytest.mark.full
def test_cg_on_the_devices_own_product():
    A, b = _chain(4), _on_device(4)
    torch.testing.assert_close(A @ sparsa.linalg.solve(A.to(DEVICE), b, method="cg").cpu(), b.cpu())


@pytest.mark.parametrize(
    "method", ["cg", *(pytest.param(m, marks=pytest.mark.full) for m in ("minres", "bicgstab", "gmres"))]
)
def test_an_iterative_solve_seldom_waits(method, quick_products):
    A, b = _chain(300).with_diagonal(2.1), _on_device(300, 2)
    moved = A.to(DEVICE)
    sparsa.linalg.solve(moved, b, method=method, rtol=0.5)
    with checks.waits(DEVICE) as found:
        x = sparsa.linalg.solve(moved, b, method=method, rtol=1e-8)  # some 60 steps of CG
    torch.testing.assert_close(A @ x.cpu(), b.cpu())
    assert len(found) <= (40 if method == "gmres" else 20), "\n".join(found)


@pytest.mark.full
@pytest.mark.parametrize("size", [20, 220])
def test_eigenvalues_and_matrix_functions(size, quick_products):
    A, results = _chain(size).with_diagonal(torch.arange(2.0, size + 2).double().sqrt() + 1), []
    for device in ("cpu", DEVICE):
        B, b = A.detach().to(device).requires_grad_(), torch.ones(size, dtype=A.dtype).to(device)
        (w, V), (U, S, _) = sparsa.linalg.eigh(B, 2), sparsa.linalg.svd(B[1:], 2)
        top, x = sparsa.linalg.eigh(B, 2, largest=True)[0], sparsa.linalg.lstsq(B[1:], b[1:])
        outs = [w, V.square(), U.square(), S, top, x, sparsa.linalg.expm_multiply(-B, b), sparsa.linalg.norm(B, 1)]
        results.append([*outs, *torch.autograd.grad(sum(out.sin().sum() for out in outs), B.values)])
    assert all(x.device == DEVICE for x in results[1])
    torch.testing.assert_close([x.cpu() for x in results[1]], results[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"weighted": True}, {"weighted": True, "replace": True}])
def test_samples_are_drawn_on_the_graphs_device(options):
    A, found = make(Kind((30, 30), nnz=200)).abs(), []
    for B in (A, A.to(DEVICE)):
        torch.manual_seed(0)
        with forced("reference"):
            pieces = sparsa.graph.sample_neighbors(B, [3, 1], [3, 2], **options), sparsa.graph.subgraph(B, [3], 1)
            matrices = [*(piece.adjacency for piece in pieces), B.sample(2, 0, **options)]
        assert all(x.device == B.device for x in (*matrices, pieces[0].nodes, pieces[1].entries))
        found.append([dense(matrix.cpu()) for matrix in matrices])
    torch.testing.assert_close(*found)


def test_the_loader_samples_where_the_graph_is():
    from torch_geometric.data import Data

    x, edges = torch.randn(30, 2), torch.randint(30, (2, 200))
    batch = sparsa.pyg.NeighborLoader(Data(x.to(DEVICE), edges.to(DEVICE)), [3, 2], disjoint=True)([4, 4])
    assert batch.x.device == batch.edge_index.device == batch.n_id.device == DEVICE
    assert torch.equal(batch.n_id[batch.edge_index].cpu(), edges[:, batch.e_id.cpu()])
    assert torch.equal(batch.x.cpu(), x[batch.n_id.cpu()])


@pytest.mark.parametrize("skew", [0, 0.1])
def test_direct_methods_go_through_the_host(skew):
    line = sparsa.diags([-1.0, 3.0, skew - 1], [-1, 0, 1], (6, 6)).double()
    A, b, results = sparsa.stack([line, 2 * line.tril().triu()]), torch.randn(6, 2, dtype=torch.float64), []
    for device in ("cpu", DEVICE):
        B, side = A.to(device, copy=True).requires_grad_(), b.to(device)
        outs = [sparsa.linalg.solve(B, side, method=method) for method in ("auto", "lu")]
        outs += [sparsa.linalg.logdet(B), sparsa.linalg.solve_triangular(B, side, upper=True)]
        outs += torch.autograd.grad(sum(out.square().sum() for out in outs), B.values)
        assert all(out.device == B.device for out in outs)
        results.append([out.cpu() for out in outs])
    torch.testing.assert_close(*results)
    with pytest.raises(torch.linalg.LinAlgError, match="item 0 is not symmetric"):
        sparsa.linalg.solve(B.tril(), side, method="cg")
