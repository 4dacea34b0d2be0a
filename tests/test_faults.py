"""Inputs that once gave a wrong result, a crash, or a cost that outgrew the job."""

import math
import time
import weakref

import numpy as np
import pytest
import torch
from support import KINDS, Kind, Layers, check, dense, make, matrix, run_python
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import sparsa
from sparsa.kernels import plans
from sparsa.ops.multiply import einsum_plan

A = matrix([[1, 0], [2, 3]])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_the_diagonal_of_a_sparse_diagonal_has_its_gradient():
    K = matrix([[2, 1], [1, 2]]).requires_grad_()
    (K - sparsa.diag(K.diagonal())).sum().backward()
    assert K.values.grad.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("form", [sparsa.from_dense, list, lambda v: [0.5, *v[1:]], lambda v: tuple(v.unbind())])
@pytest.mark.parametrize(
    "build",
    [
        A.with_values,
        sparsa.diag,
        lambda v: sparsa.from_coo(A.indices, v),
        lambda v: sparsa.from_csr([0, 1, 3], [0, 0, 1], v),
        lambda v: sparsa.SparseTensor(A.pattern, v),
    ],
)
def test_values_in_any_form_keep_their_gradient(build, form):
    v = torch.tensor([0.5, 2, 3], requires_grad=True)
    (grad,) = torch.autograd.grad(build(form(v)).square().sum(), v)
    assert grad[1:].tolist() == [4, 6]


def test_sparse_indices_mean_their_dense_selves():
    indices = sparsa.from_dense(A.indices)
    assert sparsa.from_coo(indices).pattern == sparsa.from_coo(list(indices)).pattern == A.pattern
    check(A.index_select(0, indices[0]), dense(A)[A.indices[0]])
    with pytest.raises(TypeError, match="from_torch"):
        sparsa.from_coo(A.indices.to_sparse())


@pytest.mark.parametrize(
    "convert", [np.asarray, torch.as_tensor, torch.tensor, lambda S: np.dot(S, S), lambda S: np.array([S, S])]
)
def test_no_library_reads_a_tensor_cell_by_cell(convert):
    with pytest.raises(TypeError, match=r"to_dense\(\).*to_scipy\(\)"):
        convert(sparsa.eye(100))


class _Extremes(torch.nn.Module):
    def forward(self, x):
        return x.sum() + sparsa.spmm(A, x, reduce="max").sum() + 10 * (A * x).amax(1).sum()


@pytest.mark.parametrize(
    "record",
    [
        lambda f, x: torch.export.export(f, (x,)).module(),
        lambda f, x: torch.export.export(f, (x,), strict=True).module(),
        lambda f, x: make_fx(f)(x),
    ],
)
def test_a_recorded_extreme_has_its_gradient(record):
    x = torch.tensor([[1.0], [2.0]])
    recorded = record(_Extremes(), x)
    assert torch.autograd.grad(recorded(x.requires_grad_()), x)[0].tolist() == [[12], [34]]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_in_place_sums_under_the_compiler(fullgraph):
    def f(x, y, S):
        x += S
        y -= S
        x.add_(S, alpha=2)
        S *= 2
        return S.to_dense()

    x, y = torch.ones(2, 2), torch.ones(2, 2)
    check(torch.compile(f, backend="aot_eager", fullgraph=fullgraph)(x, y, A), [[2, 0], [4, 6]])
    assert (x.tolist(), y.tolist(), A.values.tolist()) == ([[4, 1], [7, 10]], [[0, 1], [-1, -2]], [1, 2, 3])


@pytest.mark.parametrize("kind", ["coalesced", "repeats", "by_columns", "blocked"])
def test_a_masked_product_lines_up_with_its_mask(kind):
    assert sparsa.spspmm(A, A, mask=sparsa.Pattern([[1, 0], [1, 0]])).values.tolist() == [9, 1]
    mask, L, R = make(KINDS[kind]), make(Kind((4, 5), nnz=20)), make(Kind((5, 6), nnz=20))
    expected, numbers = (dense(L) @ dense(R))[tuple(Layers(mask).indices)], (((1,), (0,)), ((), ()))
    results = [sparsa.spspmm(L, R, mask), sparsa.bspspmm(L, R, mask.pattern)]
    results += [sparsa.dot_general(a, b, numbers, mask=mask) for a in (L, dense(L)) for b in (R, dense(R))]
    for result in results:
        assert result.pattern is mask.pattern
        torch.testing.assert_close(result.values.flatten(), expected)


@pytest.mark.parametrize("values", [torch.tensor([True, True]), torch.tensor([100, 100], dtype=torch.int8)])
@pytest.mark.parametrize("name", "deg2rad rad2deg conj real sin sqrt".split())
def test_repeats_of_small_types_merge_before_they_become_floats(name, values):
    twice = sparsa.from_coo([[0, 0]], values)
    check(getattr(torch, name)(twice), getattr(torch, name)(dense(twice)), equal_nan=True)


@pytest.mark.parametrize("combine", [torch.add, torch.sub, torch.maximum, torch.mul, lambda H, S: torch.cat([H, S], 2)])
def test_a_new_dimension_does_not_spread_a_hybrid_out(combine):
    H, S = A.with_values(torch.randn(3, 4)), sparsa.eye(2)[..., None]
    result = combine(H, S)
    check(result, combine(dense(H), dense(S)))
    assert result.dense_dim == 1 and result.nnz <= 5


def test_hints_hold_with_repeats():
    twice = sparsa.from_coo([[0, 0]], [3.0, 1.0])
    with pytest.raises(TypeError, match=r"pass A\.to_dense\(\) or A\.to_torch\(\)$"):
        torch.norm(twice)
    with pytest.raises(sparsa.SparseEfficiencyError, match=r"A = A\.coalesce\(\); A\.with_values"):
        twice.exp()


@pytest.mark.parametrize("form", [lambda i: (i[:, None], i), lambda i: torch.meshgrid(i, i, indexing="ij")])
def test_an_outer_selection_follows_the_entries(form):
    i = torch.randperm(100_000)[:50_000]
    sparsa.testing.assert_close(sparsa.eye(100_000)[form(i)], sparsa.eye(50_000))


def test_index_tensors_that_overlap_in_part():
    T = make(Kind((3, 4, 5, 2), nnz=60))
    i, j, k = torch.randint(3, (2, 3, 1)), torch.randint(-4, 4, (1, 3, 4)), torch.randint(2, (2, 1, 4))
    for index in ((i, j), (i, j, slice(None), k), (slice(None), j[..., :1].expand(2, 3, 4), 1, k[:, :, :1])):
        check(T[index], dense(T)[index])


@pytest.mark.parametrize("width", [16, 32, 64, 128, 512])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 2, 0)])
def test_einsum_plans_no_huge_dense_intermediate(width, order):
    given = [("rij", 3, 2**19), ("jf", None, 0), ("rfg", None, 0)]
    operands = tuple(einsum_plan.Operand(tuple(given[n][0]), *given[n][1:]) for n in order)
    sizes = {"r": 237, "i": 14505, "j": 14505, "f": width, "g": width}
    steps, _ = einsum_plan.plan(operands, ("i", "g"), tuple(sizes.items()), None)
    for step in steps:
        assert step.kind in ("hybrid", "sampled") or math.prod(sizes[label] for label in step.labels) <= 2**19 * width


@pytest.mark.parametrize(
    "loop",
    [
        sparsa.unbind,
        sparsa.stack,
        lambda B: B.to_scipy(),
        lambda B: B.reshape(10**6, 10**6, 2, 2).to_scipy(),
        lambda B: B.to_torch(torch.sparse_csr),
        sparsa.vmap(lambda item: item.to_dense()),
        sparsa.vmap(lambda item: item.T.unbind()[0].sum()),
        lambda B: torch.vmap(lambda x: sparsa.spmm(A, x, "max"))(torch.ones(2, 1).expand(10**12, 2, 1)),
        lambda B: torch.vmap(lambda v: sparsa.spmm(A.with_values(v), v[:2], "max"))(A.values.expand(10**12, 3)),
    ],
)
def test_a_huge_batch_is_refused_at_once(loop):
    start = time.monotonic()
    with pytest.raises(sparsa.SparseEfficiencyError):
        loop(sparsa.from_coo([[5], [0], [1]], shape=(10**12, 2, 2)))
    assert time.monotonic() - start < 60  # not a measure of speed: the loop had no end


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_tensor_built_in_a_graph_keeps_its_plans(backend, monkeypatch):
    build = torch.compile(lambda i, v: sparsa.from_coo(i, 2 * v, (2, 2)), backend=backend, fullgraph=True)
    B, other = build(A.indices, A.values), build(A.indices.flip(0), A.values)
    monkeypatch.setattr(plans.Plans, "__init__", lambda *_, **__: pytest.fail("planned again"))
    assert ((B @ torch.ones(2)).tolist(), (other @ torch.ones(2)).tolist()) == ([2, 10], [6, 6])


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.full)])
def test_a_spawned_process_receives_its_tensors(method, tmp_path):
    (tmp_path / "main.py").write_text(f"""
import torch, sparsa
def show(rank, I, part):
    print(I.indices.tolist(), part.values.tolist())
if __name__ == "__main__":
    I = sparsa.eye(2)
    torch.multiprocessing.start_processes(show, (I, I.with_values(torch.arange(9.0)[:2])), start_method="{method}")
""")
    code = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
    assert run_python(code, tmp_path / "main.py") == "[[0, 1], [0, 1]] [0.0, 1.0]"


@pytest.mark.parametrize("context", [lambda: FakeTensorMode(), lambda: torch.device("meta")], ids=["fake", "meta"])
def test_tensors_without_data_give_shapes_or_are_refused_by_name(context):
    with context():
        indices, x = torch.zeros(2, 5, dtype=torch.int64), torch.ones(3, 4)
        S = sparsa.from_coo(indices, torch.ones(5), (3, 3))
        assert (S @ x).shape == (sparsa.eye(3) @ x).shape == (3, 4) and S.softmax(1).sum(0).shape == (3,)
        needing_data = [
            lambda: sparsa.from_coo(indices),
            lambda: sparsa.from_csr(indices[0], indices[1]),
            lambda: sparsa.from_dense(x),
            lambda: sparsa.pool(x, indices[0]),
            lambda: S[indices[0]],
            lambda: S[1:],
            lambda: S.select_entries(indices[0] > 0),
            lambda: S + S.T,
            lambda: S @ S,
            lambda: sparsa.cat([S, S]),
            S.coalesce,
            S.tril,
        ]
        for call in needing_data:
            with pytest.raises(ValueError, match=r"meta device|FakeTensorMode"):
                call()


def test_an_identity_of_a_traced_size_is_exported():
    class Scale(torch.nn.Module):
        def forward(self, x):
            return sparsa.eye(x.shape[0]) @ x + sparsa.diag(x[:, 0]) @ x

    sizes, x = {"x": {0: torch.export.Dim.DYNAMIC}}, torch.randn(5, 2)
    for strict in (False, True):
        program = torch.export.export(Scale(), (torch.ones(3, 2),), dynamic_shapes=sizes, strict=strict)
        check(program.module()(x), x + x[:, :1] * x)
    with pytest.raises(Exception, match="derives a new pattern"):
        torch.compile(lambda S: S.tril().sum(), fullgraph=True, backend="eager")(A)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("f", [lambda x: A @ x, lambda x: sparsa.from_dense(x).sum(), lambda x: (A * x).values])
def test_jit_trace_is_refused_by_name(f):
    f(torch.ones(2, 2))
    with pytest.raises(TypeError, match=r"jit\.trace"):
        torch.jit.trace(f, torch.ones(2, 2))


@pytest.mark.parametrize("index", [torch.tensor([1, 0]), torch.tensor([True, False]), torch.eye(2).bool()])
def test_torch_never_takes_a_sparse_tensor_for_a_list_of_cells(index):
    S, D = sparsa.from_dense(index), A.to_dense()
    for use in (lambda: D[S], lambda: torch.tensor([S, S]), lambda: torch.as_tensor([S])):
        with pytest.raises((TypeError, RuntimeError, NotImplementedError), match=r"(?i)sparse"):
            use()
    assert torch.equal(dense(A[S]), D[index])
    assert [dense(row).tolist() for row in reversed(S)] == index.flip(0).tolist() and len(S) == 2


def test_export_takes_a_diagonal_that_is_made_in_the_model():
    class Model(torch.nn.Module):
        def forward(self, x):
            return (A + sparsa.eye(2)) @ x + (sparsa.diag(x[0]) @ A) @ x

    x, D = torch.rand(2, 2), A.to_dense()
    program = torch.export.export(Model(), (torch.ones(2, 2),), strict=False).module()
    torch.testing.assert_close(program(x), (D + torch.eye(2)) @ x + x[0].diag() @ D @ x)


@pytest.mark.parametrize("step", [torch.matmul, lambda G, x: sparsa.propagate(G, torch.tanh, cols=x)])
def test_a_kept_loss_holds_no_pattern_after_backward(step):
    G = sparsa.from_coo([[0, 1], [1, 0]], [1.0, 2.0], (2, 2))
    loss, plans_alive = step(G, torch.ones(2, 3, requires_grad=True)).sum(), weakref.ref(G.pattern.plans)
    loss.backward(retain_graph=True)
    loss.backward()
    del G
    assert plans_alive() is None
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_compiled_comparison_with_a_dense_tensor():
    x = torch.tensor([[0.5, 4.0], [4.0, 1.0]])
    assert torch.equal(torch.compile(lambda x, A: x < A, backend="aot_eager")(x, A).to_dense(), A.to_dense() > x)


def test_python_floats_keep_double_precision():
    assert A.double().minimum(0.1).values.tolist() == [0.1] * 3
    assert (A.double() * 1e60).minimum(1e50).values.tolist() == [1e50] * 3
    assert sparsa.from_coo([[0, 1]], [0.1, torch.ones((), dtype=torch.float64)]).values.tolist() == [0.1, 1]


def test_a_trace_before_dispatch_sees_the_product():
    x = torch.rand(2, 2)
    torch.testing.assert_close(make_fx(lambda x: A @ x, pre_dispatch=True)(torch.ones(2, 2))(x), A.to_dense() @ x)


def test_expanded_operands_are_never_spelled_out():
    n = 10**6
    E, column, index = sparsa.eye(n), torch.full((n, 1), 0.5), np.arange(n // 2)
    assert E[np.broadcast_to(index[:, None], (n // 2, n // 2)), index].nnz == n // 2
    assert int((column.expand(n, n) < E).values.sum()) == n
    with pytest.raises(MemoryError, match="unexpanded"):
        E * column.requires_grad_().expand(n, n)
    with pytest.raises(MemoryError, match="separate tensors"):
        sparsa.pool(torch.ones(4, 1), sparsa.from_coo([[0], [0], [0]], [1.0], (10**12, 2, 2)))


def test_short_integers_wrap_round_before_they_are_promoted():
    S = sparsa.from_coo([[0, 0]], torch.tensor([30000, 30000], dtype=torch.int16))
    assert S.float().to_dense().item() == 2 * (S * 0.5).to_dense().item() == S.to_dense().item() == -5536


def test_odd_but_valid_arguments():
    assert torch.equal(A.sum(torch.tensor(1)), A.to_dense().sum(1))
    with torch.autocast("cpu"):
        assert (A.to("meta") @ torch.ones(2, device="meta")).shape == A.to("meta").sum(0).shape == (2,)
