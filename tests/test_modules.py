"""Sparse tensors in modules: state dicts, averaged weights, fixed graphs, and torch's own layers."""

import copy
import gc
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support import KINDS, Kind, check, dense, make, matrix, run_python
from torch import func, nn
from torch.nn.utils import prune
from torch.optim import swa_utils

import sparsa
from sparsa.kernels.plans import Plans
from sparsa.nn import SparseLinear, SparseParameter, positions

SAVED = Path(__file__).parent / "saved"
A, B = matrix([[1, 0], [2, 3]]), matrix([[4, 5], [0, 6]])  # as many entries, elsewhere
X = torch.tensor([[1.0], [10.0]])


def _pruned(inputs, outputs, amount=0.7):
    return prune.remove(prune.l1_unstructured(nn.Linear(inputs, outputs), "weight", amount), "weight")


def _assert_same(actual, expected):
    assert actual.pattern == expected.pattern and torch.equal(actual.values, expected.values)


def _index_bytes(module):
    return sum(tensor.nbytes for key, tensor in module.state_dict().items() if not key.endswith(("values", "bias")))


# Format version 2


@given(st.data())
def test_positions_come_back_in_their_order(data):
    grid = data.draw(st.lists(st.integers(1, 40) | st.integers(1, 2**63 - 1), max_size=4))
    entries = data.draw(st.lists(st.tuples(*(st.integers(0, size - 1) for size in grid)), max_size=60))
    entries.sort(key=data.draw(st.sampled_from([lambda e: 0, lambda e: e, lambda e: e[:1], lambda e: e[::-1]])))
    coords = torch.tensor(entries, dtype=torch.int64).reshape(len(entries), len(grid)).T.numpy()
    assert positions.unpack(positions.pack(coords, grid), grid, len(entries))[0].tolist() == coords.tolist()


@pytest.mark.parametrize("kind", [*KINDS.values(), Kind((0, 3)), Kind((5,)), Kind((4, 6), (), (2, 1), 30, "sorted")])
def test_state_dicts_pass_through_safetensors(kind):
    for original in (make(kind), make(kind).T) if len(kind.sparse) > 1 else [make(kind)]:
        loaded = SparseParameter(A.double())
        loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(SparseParameter(original).state_dict())))
        _assert_same(loaded(), original)


def test_a_model_with_one_pattern_twice_and_a_transposed_weight_saves(tmp_path):
    def build(weight):
        return nn.Sequential(SparseLinear(weight.T), SparseLinear(weight), SparseLinear(weight, blocksize=(1, 2)))

    model, fresh, x = build(sparsa.random((4, 6), 0.5)), build(sparsa.eye(4, 6)), torch.randn(3, 4)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(fresh, tmp_path / "model.safetensors")
    for saved, loaded in zip(model, fresh):
        _assert_same(loaded.weight(), saved.weight())
    assert torch.equal(fresh[:2](x), model[:2](x)) and torch.equal(fresh[2].weight.mask, model[2].weight.mask)


@pytest.mark.parametrize("density", [0.5, 0.1, 0.01])
def test_a_pruned_layer_has_under_two_bytes_of_index_a_weight(density):
    kept = torch.rand(300, 520) < density
    by_rows, by_columns = kept.nonzero().T, kept.T.nonzero().T.flip(0)
    top = torch.rand(300, 520).topk(int(520 * density)).indices  # sorted by row alone
    tops = torch.stack([torch.arange(300).repeat_interleave(top.shape[1]), top.flatten()])
    for indices in (by_rows, by_columns, tops):
        layer = SparseLinear(sparsa.Pattern(indices, (300, 520)))
        assert _index_bytes(layer) < (2 if indices is tops or density < 0.1 else 1) * indices.shape[1]
        assert sum(buffer.nbytes for buffer in layer.buffers()) <= 128


def _versioned_model():
    return nn.ModuleDict(
        {
            "plain": SparseLinear(sparsa.eye(3, 4)),
            "blocked": SparseLinear(sparsa.eye(3, 4), blocksize=(1, 2)),
            "hybrid": SparseParameter(A),
            "counts": SparseParameter(A.long(), requires_grad=False),
        }
    )


@pytest.mark.parametrize("name", ["version1_state_dict", "version1_modules", "version2_state_dict"])
def test_what_each_version_saved_keeps_loading(name):
    saved = torch.load(SAVED / f"{name}.pt", weights_only=name.endswith("state_dict"))
    model, W = _versioned_model(), torch.tensor([[1.0, 0, 0, 0], [0, 0, 2, 3], [0, 0, 0, 0]])
    model.load_state_dict(saved if isinstance(saved, dict) else saved.state_dict())
    for loaded in [model] if isinstance(saved, dict) else [model, saved]:
        for layer in (loaded.plain, loaded.blocked):
            check(layer(torch.eye(4)), W.T + torch.tensor([10, 20, 30]))
        loaded.blocked(torch.ones(4)).sum().backward()
        assert loaded.blocked.weight.values.grad.flatten().tolist() == [1, 0, 1, 1]
        assert loaded.hybrid().indices.tolist() == [[1, 0, 1], [2, 0, 2], [0, 3, 0]]
        assert loaded.hybrid.shape == (2, 3, 4, 2) and loaded.hybrid.values.flatten().tolist() == [0, 1, 2, 3, 4, 5]
        check(loaded.counts(), W.long())


def test_damage_is_refused_and_changes_nothing():
    weight, state = SparseParameter(A), SparseParameter(sparsa.random((9, 9), nnz=16)).state_dict()
    packed = state["positions"]
    flips = [packed.index_put((torch.tensor(at),), packed[at] ^ 16) for at in range(1, len(packed))]
    for damaged in (*flips, packed[:-1], packed[:1], packed.float(), packed.tolist()):
        with pytest.raises((ValueError, IndexError, RuntimeError), match=r"positions|outside"):
            weight.load_state_dict(state | {"positions": damaged})
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        weight.load_state_dict(state | {"header": torch.tensor([3, 0, 0, 9, 9])})
    _assert_same(weight(), A)


# Loading


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("blocksize", [None, (2, 1)])
def test_a_layer_that_does_not_fit_is_refused_whole(blocksize, assign):
    model, x = nn.Sequential(SparseLinear(_pruned(4, 6), blocksize=blocksize)), torch.randn(3, 4)
    before, parameters = model(x), [*model.parameters()]
    wider, other = (nn.Sequential(SparseLinear(_pruned(n, 6, 0.5), blocksize=blocksize)).state_dict() for n in (9, 4))
    values = other["0.weight.values"]
    for state, message in [
        (wider, r"size mismatch for weight.*\(6, 9\).*\(6, 4\)"),
        (other | {"0.bias": torch.ones(5)}, "size mismatch for bias"),
        (other | {"0.bias": None}, "torch.Tensor for 'bias'"),
        (other | {"0.weight.mask": torch.ones(1, dtype=torch.bool)}, "size mismatch"),
        ({key: other[key] for key in other if "mask" not in key} | {"0.weight.values": values[..., None]}, "mismatch"),
        ({key: other[key] for key in other if "positions" not in key}, "positions"),
    ]:
        with pytest.raises(RuntimeError, match=message) as caught:
            model.load_state_dict(state, assign=assign)
        assert "key(s)" not in str(caught.value)
        assert torch.equal(model(x), before) and all(a is b for a, b in zip(model.parameters(), parameters))


def test_part_of_a_state_dict_loads_only_where_it_fits():
    weight, other = SparseParameter(A), SparseParameter(B).state_dict()
    with pytest.raises(RuntimeError, match="no 'values'"):
        weight.load_state_dict({key: other[key] for key in other if key != "values"}, strict=False)
    assert weight.load_state_dict({"values": 2 * A.values}, strict=False).missing_keys == [
        "header",
        "positions",
        "checksum",
    ]
    _assert_same(weight(), 2 * A)


def test_a_load_in_inference_mode_leaves_ordinary_buffers():
    model, source = SparseLinear(A, False, blocksize=2), SparseLinear(B, False, blocksize=2)
    with torch.inference_mode():
        model.load_state_dict(source.state_dict())
    assert not any(buffer.is_inference() for buffer in model.buffers()) and model(X.T).tolist() == [[54, 60]]


def test_no_gradient_is_carried_to_another_pattern():
    weight = SparseParameter(A)
    (weight() @ X).sum().backward()
    weight.load_state_dict(SparseParameter(matrix([[2, 0], [4, 6]])).state_dict())
    assert weight.pattern is A.pattern and weight.values.grad.tolist() == [1, 1, 10]
    weight.load_state_dict(SparseParameter(B).state_dict())
    assert weight.values.grad is None
    (weight() @ X).sum().backward()
    assert weight.values.grad.tolist() == [1, 10, 10]


def test_resuming_in_the_documented_order_continues_the_run():
    def steps(layer, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            layer(torch.arange(4.0)).square().sum().backward()
            optimizer.step()

    first, second = SparseLinear(_pruned(4, 6)), SparseLinear(sparsa.eye(6, 4))
    steps(first, optimizer := torch.optim.Adam(first.parameters()))
    second.load_state_dict(first.state_dict())
    (resumed := torch.optim.Adam(second.parameters())).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    steps(first, optimizer), steps(second, resumed)
    _assert_same(second.weight(), first.weight())


@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_model_on_the_meta_device(assign):
    source, model = _versioned_model(), _versioned_model().to("meta")
    source.plain = SparseLinear(_pruned(4, 3))
    (model if assign else model.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    for name in ("plain.weight", "blocked.weight", "hybrid", "counts"):
        _assert_same(model.get_submodule(name)(), source.get_submodule(name)())


# Values that travel without `load_state_dict`

AVERAGES = {
    "default": {},
    "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.9999)},
    "ema_multi": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
    "swa_multi": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
}


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("average", AVERAGES)
def test_averaging_moves_no_entry(average, use_buffers):
    W, source = sparsa.random((3000, 3000), nnz=500), _pruned(8, 4)
    counts, flags = W.with_values(torch.arange(500)), W.with_values(torch.arange(500) % 3 > 0)
    fixed = [SparseParameter(graph, requires_grad=False) for graph in (counts, flags)]
    model = nn.ModuleList([SparseParameter(W), SparseLinear(source, blocksize=2), *fixed])
    twin = nn.ParameterList([W.values.clone()])
    averaged, expected = (
        swa_utils.AveragedModel(m, use_buffers=use_buffers, **AVERAGES[average]) for m in (model, twin)
    )
    for _ in range(3):
        model[0].values.data += 1
        twin[0].data += 1
        averaged.update_parameters(model), expected.update_parameters(twin)
    model.load_state_dict(averaged.module.state_dict())
    for result in (averaged.module, model):
        _assert_same(result[0](), W.with_values(expected.module[0]))
        check(result[1].weight(), source.weight.detach())
        _assert_same(result[2](), counts), _assert_same(result[3](), flags)


def test_averaging_over_the_state_dict_moves_no_entry():
    model = SparseParameter(W := sparsa.random((3000, 3000), nnz=500))
    averaged = copy.deepcopy(model)
    for own, new in zip(averaged.state_dict().values(), model.state_dict().values()):
        own.copy_(0.9999 * own + 0.0001 * new)
    assert averaged.pattern == W.pattern


def test_values_bring_their_pattern_along():
    own, other = SparseParameter(A), SparseParameter(B)
    for lent in (other.state_dict(), (dict(other.named_parameters()), dict(other.named_buffers()))):
        _assert_same(func.functional_call(own, lent), B)
        _assert_same(own(), A)
    averaged = swa_utils.AveragedModel(own)
    averaged.update_parameters(other)
    _assert_same(averaged(), B)


def test_values_whose_pattern_is_gone_are_refused():
    weight, state = SparseParameter(A), SparseParameter(sparsa.random((70, 90), nnz=3)).state_dict()
    gc.collect()
    own = weight.state_dict()
    for name in ("values", "checksum"):
        own[name].copy_(state[name])
    with pytest.raises(ValueError, match="load_state_dict"):
        weight()
    weight.load_state_dict(state)
    assert weight().shape == (70, 90)


def test_an_ensemble_needs_one_pattern():
    def run(*weights):
        layers = [SparseLinear(weight, bias=False) for weight in weights]
        base = copy.deepcopy(layers[0]).to("meta")
        return torch.vmap(lambda state: func.functional_call(base, state, X.T))(func.stack_module_state(layers))

    assert run(A, 2 * A).tolist() == [[[1, 32]], [[2, 64]]]
    with pytest.raises(ValueError, match="different patterns"):
        run(A, B)


def run_on_two_ranks(code, folder, *arguments):
    """Calls the `work(rank)` that `code` defines, which returns its DDP wrapper."""
    (folder / "train.py").write_text(f"""
import sys, torch, sparsa, torch.distributed as dist
{code}
def main(rank):
    dist.init_process_group("gloo", "file://" + sys.argv[1], world_size=2, rank=rank)
    wrapped = work(rank)
    dist.barrier()
    del wrapped
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork" if sys.platform == "linux" else "spawn")
    print("done")
""")
    launch = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    assert run_python(launch, folder / "train.py", folder / "store", *arguments) == "done"


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.full)])
def test_ddp_brings_ranks_to_one_pattern(tmp_path, mode):
    code = """
from sparsa.nn import SparseLinear, SparseParameter
from torch.nn.parallel import DistributedDataParallel as DDP

class Model(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        W = torch.tensor([[1.0, 0], [2, 3]])
        self.layer = SparseLinear(sparsa.from_dense(W.roll(rank, 1)), bias=False)
        self.blocked = SparseLinear(sparsa.from_dense(W.roll(rank, 1)), bias=False, blocksize=2)
        self.resized = SparseParameter(sparsa.eye(2) if rank == 0 else sparsa.from_dense(W))
        self.graph = SparseParameter(sparsa.from_dense(torch.eye(2).roll(rank, 0)), requires_grad=False)
        self.counts = SparseParameter(sparsa.from_dense(W.long() * (1 + rank)), requires_grad=False)
        self.own = SparseParameter(sparsa.from_dense(W.roll(rank, 0)), requires_grad=False)
        self._ddp_params_and_buffers_to_ignore = ["own.values", "_orig_mod.own.values"]

    def forward(self, x):
        return self.graph() @ (self.resized() @ (self.layer(x) + self.blocked(x)))

def work(rank):
    model = Model(rank)
    wrapped = DDP(torch.compile(model, backend="eager", fullgraph=True) if sys.argv[2] == "compiled" else model)
    for _ in range(2):
        out = wrapped(torch.tensor([1.0, 10]) * (rank + 1))
        out.sum().backward()
    assert out.tolist() == [2 * (rank + 1), 64 * (rank + 1)], out
    assert model.layer.weight.values.grad.tolist() == [3, 3, 30]
    assert model.blocked.weight.values.grad.tolist() == [[[3, 0], [3, 30]]]
    assert model.resized.values.grad.tolist() == [6, 192]
    assert model.counts.values.tolist() == [1, 2, 3]
    assert model.own().to_dense()[rank].tolist() == [1, 0]
    return wrapped
"""
    run_on_two_ranks(code, tmp_path, mode)


# Fixed graphs


class Convolution(nn.Module):
    def __init__(self, graph, as_buffer=False):
        super().__init__()
        self.weight, self.as_buffer = nn.Parameter(torch.tensor([[2.0]])), as_buffer
        if as_buffer:
            self.register_buffer("adjacency", graph.clone())
        else:
            self.adjacency = SparseParameter(graph, requires_grad=False)

    def forward(self, x):
        return (self.adjacency if self.as_buffer else self.adjacency()) @ (x @ self.weight)


def _assert_convolves(module, graph):
    x = X.clone().requires_grad_()
    check(out := module(x), 2 * dense(graph).float() @ X)
    check(torch.autograd.grad(out.sum(), x)[0], 2 * dense(graph).float().sum(0)[:, None])


@pytest.mark.parametrize("as_buffer", [False, True])
def test_a_fixed_graph_follows_its_module(as_buffer):
    model = Convolution(A, as_buffer)
    twin, averaged = copy.deepcopy(model), swa_utils.AveragedModel(model)
    averaged.update_parameters(model), averaged.update_parameters(model)
    model.load_state_dict(Convolution(B, as_buffer).state_dict())
    _assert_convolves(twin, A), _assert_convolves(averaged, A), _assert_convolves(model.share_memory(), B)
    assert model.double()(X.double()).dtype == torch.float64


@pytest.mark.parametrize("as_buffer", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_graph_keeps_its_plans_and_follows_a_load(backend, as_buffer, monkeypatch):
    torch.compiler.reset()
    model = Convolution(A, as_buffer)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    _assert_convolves(compiled, A)
    for graph in (B, matrix([[0, 7], [8, 0]])):
        model.load_state_dict(Convolution(graph, as_buffer).state_dict())
        _assert_convolves(compiled, graph)
    monkeypatch.setattr(Plans, "__init__", lambda *_, **__: pytest.fail("planned again"))
    _assert_convolves(compiled, graph)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.int64, marks=pytest.mark.full)])
def test_a_fixed_graph_is_exported(strict, dtype, tmp_path):
    program = torch.export.export(Convolution(A.to(dtype)), (X,), strict=strict)
    assert "assert_async" not in program.graph_module.code  # a failed one ruins a CUDA context
    _assert_convolves(program.module(), A)
    torch.export.save(program, tmp_path / "model.pt2")
    _assert_convolves(torch.export.load(tmp_path / "model.pt2").module(), A)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_what_cannot_take_a_buffer_names_the_way(one_rank):
    model = Convolution(A, as_buffer=True)
    (averaged := swa_utils.AveragedModel(model, use_buffers=True)).update_parameters(model)
    for name, attempt in [
        ("AveragedModel", lambda: averaged.update_parameters(model)),
        ("DistributedDataParallel", lambda: nn.parallel.DistributedDataParallel(model)),
        ("torch.export", lambda: torch.export.export(model, (X,))),
    ]:
        with pytest.raises(TypeError, match=rf"{name}.*buffer.*SparseParameter\(A, requires_grad=False\)"):
            attempt()
    _assert_convolves(torch.export.export(model, (X,), strict=True).module(), A)


@pytest.mark.full
def test_distributed_checkpoints_carry_the_pattern(one_rank, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    dcp.save(get_model_state_dict(Convolution(B)), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(model := Convolution(A)), checkpoint_id=tmp_path)
    set_model_state_dict(model, state)
    _assert_convolves(model, B)


# Inside torch's layers


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize("name", ["0.linear1", "0.linear2", "0.self_attn.out_proj", "1.linear1", "1.linear2"])
def test_inside_a_transformer(name):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), 2).eval()
    path = f"layers.{name}"
    source = prune.remove(prune.l1_unstructured(model.get_submodule(path), "weight", 0.7), "weight")
    (converted := copy.deepcopy(model)).set_submodule(path, SparseLinear(source))
    x, is_padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():  # where torch takes its fused kernel, and nests a padded batch
        torch.testing.assert_close(converted(x), model(x))
        torch.testing.assert_close(*(m(x, src_key_padding_mask=is_padding)[~is_padding] for m in (converted, model)))
    for each in (converted, model):
        (each(x) * x).sum().backward()
    weight = converted.get_submodule(path).weight
    torch.testing.assert_close(weight.values.grad, source.weight.grad[tuple(weight.indices)])


def test_a_parent_may_read_the_weight():
    layer = SparseLinear(A.double(), bias=False)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == ((2, 2), torch.float64, A.device)
    assert nn.functional.linear(X.T.double(), weight=layer.weight).tolist() == [[1, 32]]
    for attempt in (lambda: X.T @ layer.weight, lambda: torch.sum(layer.weight)):
        with pytest.raises(TypeError, match="call it"):
            attempt()
    with pytest.raises(TypeError, match="requires_grad=False"):
        SparseParameter(A.long())
    with pytest.raises(ValueError, match="values' shape"):
        SparseParameter(A, mask=torch.ones(2, dtype=torch.bool))
