"""Whole pruned models: conversion both ways, and their checkpoints."""

import copy
import gc
import io
import pickle
import types

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao.pruning import FakeSparsity
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import sparsa
from sparsa.nn import SparseLinear, densify, load_sparse, sparsify

pytestmark = pytest.mark.filterwarnings("ignore::sparsa.SparseEfficiencyWarning", "ignore:.*nested tensors is in proto")


def _mask(layer, amount=0.8):
    return (torch.randperm(layer.weight.numel()) >= amount * layer.weight.numel()).view(layer.weight.shape)


def _zeroed(layer, amount=0.8):
    layer.weight.data *= _mask(layer, amount)
    return layer


def _masked(layer, amount=0.8):
    return prune.custom_from_mask(layer, "weight", _mask(layer, amount))


def _parametrized(layer):
    return parametrize.register_parametrization(layer, "weight", FakeSparsity(_mask(layer)))


def _mlp():
    return nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 10, bias=False), nn.Linear(10, 3))


def _twice(build):
    """`deepcopy` refuses what `prune` has touched."""
    return [torch.manual_seed(1) and build() for _ in range(2)]


def _sparse_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, SparseLinear)]


def _assert_alike(converted, dense, run):
    """Equal outputs, and equal gradients for every parameter."""
    outputs = [run(model) for model in (converted, dense)]
    assert_close(*outputs)
    for output in outputs:
        (output * torch.arange(output.shape[-1]).cos()).sum().backward()
    expected = {
        name.replace("parametrizations.weight.original", "weight").replace("weight_orig", "weight"): parameter.grad
        for name, parameter in dense.named_parameters()
    }
    for name, parameter in converted.named_parameters():
        grad = expected.pop(name.removesuffix(".values").replace("weight_orig", "weight"))
        if name.endswith(".values") and grad is not None:
            grad = grad[tuple(converted.get_submodule(name.removesuffix(".values")).indices)]
        assert_close(parameter.grad, grad, atol=1e-4, rtol=1e-4)
    assert not expected


@pytest.mark.parametrize("prune_layer", [_zeroed, _masked, _parametrized])
def test_a_converted_model_equals_the_masked_one_and_comes_back(prune_layer):
    def build():
        model = _mlp()
        prune_layer(model[0]), prune_layer(model[2]).requires_grad_(False)
        return model

    (model, dense), x = _twice(build), torch.randn(2, 4, 10)
    assert sparsify(model) is model and _sparse_names(sparsify(model)) == ["0", "2"]
    assert (model[0].weight().nnz, model[0].in_features, model[0].out_features) == (40, 10, 20)
    _assert_alike(model, dense, lambda each: each(x))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double().float()):
        assert torch.equal(twin(x), model(x)) and type(densify(twin)[0]) is nn.Linear
    for layer in (dense[0], dense[2]):
        if prune_layer is not _zeroed:
            (prune.remove if prune_layer is _masked else parametrize.remove_parametrizations)(layer, "weight")
    assert densify(model) is model and repr(model) == repr(dense)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in dense.parameters()]
    assert list(model.state_dict()) == list(dense.state_dict()) and vars(model[0]).keys() == vars(dense[0]).keys()
    assert_close(model.state_dict(), dense.state_dict(), rtol=0, atol=0)
    model.load_state_dict(dense.state_dict())


def test_the_rule():
    def converts(layer, **options):
        return isinstance(sparsify(layer, **options), SparseLinear)

    def blank():
        return _zeroed(nn.Linear(10, 10), 1)

    assert converts(_zeroed(nn.Linear(10, 10), 0.7)) and not converts(_zeroed(nn.Linear(10, 10), 0.69))
    assert converts(prune.l1_unstructured(nn.Linear(16, 1), "weight", 0.7))  # 11 of 16
    assert converts(nn.Linear(2, 2), min_sparsity=0) and not converts(blank(), min_sparsity=0)
    assert not converts(_masked(blank(), 0.5)) and sparsify(_masked(nn.Linear(2, 2), 1))(torch.ones(2)).shape == (2,)
    assert sparsify(_masked(blank())).weight().nnz == sparsify(_parametrized(blank())).weight().nnz == 20
    model = nn.ModuleDict({name: _zeroed(nn.Linear(5, 5)) for name in "abc"})
    model["alias"] = model["c"]
    assert _sparse_names(sparsify(model, filter=lambda name, layer: name in ("b", "c"))) == ["b"]
    for options, error in [
        ({"min_sparsity": 70}, ValueError),
        ({"min_sparsity": "1"}, TypeError),
        ({"filter": "a"}, TypeError),
    ]:
        with pytest.raises(error, match=next(iter(options))):
            sparsify(model, **options)


def test_a_failed_conversion_changes_nothing():
    model = nn.Sequential(_masked(nn.Linear(5, 5)), nn.Linear(5, 5, device="meta"))
    with pytest.raises(ValueError, match="1 is on the meta device"):
        sparsify(model)
    assert type(model[0]) is nn.Linear and prune.is_pruned(model[0])
    assert densify(sparsify(model[0]).to("meta")).weight.shape == (5, 5)


def test_the_weight_is_the_one_that_a_call_would_use():
    stale = _masked(nn.Linear(10, 10))
    stale.weight_orig.data += 1
    normed = parametrizations.weight_norm(_zeroed(nn.Linear(50, 2)))
    spectral = _parametrized(parametrizations.spectral_norm(nn.Linear(10, 10))).eval()
    original = _parametrized(nn.Linear(10, 10))
    for layer, expected in [
        (stale, stale.weight_orig * stale.weight_mask),
        (normed, normed.weight),
        (spectral, spectral.weight),
        (copy.deepcopy(original), original.weight),
    ]:
        assert torch.equal(sparsify(layer).weight().to_dense(), expected)
    assert original(torch.ones(10)).shape == (10,)  # a copy shares its parametrized class


def test_a_pruned_bias_stays_masked():
    model, dense = _twice(lambda: prune.l1_unstructured(_masked(nn.Linear(10, 6)), "bias", 0.5))
    _assert_alike(sparsify(model), dense, lambda each: each(torch.ones(10)))
    loaded = load_sparse(nn.Linear(10, 6), model.state_dict())
    assert torch.equal(loaded.bias, model.bias) and set(densify(model).state_dict()) == {"weight", "bias"}


class Renamed(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.register_buffer("note", torch.ones(1))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_subclass_loses_no_method():
    mixed = type("Mixed", (nn.Linear, type("Mixin", (), {"describe": str})), {})
    own = type("Own", (SparseLinear,), {})
    assert type(sparsify(_zeroed(mixed(5, 5)))) is mixed and type(densify(own(sparsa.eye(2)))) is own


def test_subclasses_hooks_and_shared_layers():
    def build():
        shared, patched = _masked(Renamed()), _zeroed(nn.Linear(5, 5))
        shared.register_forward_hook(lambda layer, inputs, output: output + layer.note)
        patched.forward = torch.sin
        return nn.Sequential(shared, _zeroed(Doubled(5, 5)), patched, shared)

    model, dense = _twice(build)
    assert _sparse_names(sparsify(model)) == ["0"] and model[0] is model[3]
    _assert_alike(model, dense, lambda each: each(torch.ones(5)))
    assert type(densify(model)[3]) is Renamed
    assert_close(model(torch.ones(5)), dense(torch.ones(5)))


def _tied():
    model = nn.Sequential(nn.Embedding(10, 10), *(nn.Linear(10, 10) for _ in range(3)))
    model[2].weight, model[3].weight = _zeroed(model[1]).weight, _zeroed(model[0]).weight
    return model


def test_tied_weights_stay_tied():
    model, dense = _twice(_tied)
    assert _sparse_names(sparsify(model)) == ["1", "2"] and model[1].weight.values is model[2].weight.values
    _assert_alike(model, dense, lambda each: each(torch.arange(10)))
    assert densify(model)[1].weight is model[2].weight and model[3].weight is model[0].weight
    assert not _sparse_names(sparsify(model, filter=lambda name, layer: name != "2"))
    _masked(model[1]), _masked(model[2])
    assert not _sparse_names(sparsify(model))  # their masks differ


def test_weights_that_share_memory_stay_dense():
    model, flat = nn.Sequential(*(nn.Linear(10, 10) for _ in range(3))), _zeroed(nn.Linear(10, 20), 0.9).weight.data
    model[0].weight, model[1].weight, model[2].weight = map(nn.Parameter, (flat[:10], flat[10:], flat[10:].T))
    assert _sparse_names(sparsify(model)) == ["0"]


# Parents that read a child's weight


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = _zeroed(nn.Linear(10, 10)), read

    def forward(self, x):
        return self.read(x, self.layer.weight)


READS = [
    lambda x, w: nn.functional.linear(x, w.to(x.dtype)),
    lambda x, w: x @ w.T + x @ w + (w @ x.T).T,
    lambda x, w: torch.einsum("ti,oi->to", x, w) * w.size(0) / w.ndim,
    lambda x, w: x @ torch.cat([w, 2 * w])[5:15],
    lambda x, w: x.double() @ w.double() + w[0] + w.data.norm() + (w == 0).sum(),
]


@pytest.mark.parametrize("read", READS)
def test_a_parent_reads_the_dense_weight(read):
    (model, dense), x = _twice(lambda: Reader(read)), torch.randn(3, 10)
    _assert_alike(sparsify(model), dense, lambda each: each(x))
    assert type(model(x)) is torch.Tensor and model.layer.weight.dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_dense_weight_is_refused(mode):
    with mode():
        weight = sparsify(_zeroed(nn.Linear(10, 10))).weight
        for write in (
            lambda: nn.init.normal_(weight),
            lambda: weight.data.zero_(),
            lambda: weight.T[0].add_(1),
            lambda: weight.__setitem__(0, 1),
            lambda: setattr(weight, "data", torch.ones(10, 10)),
            lambda: setattr(weight.data, "data", torch.ones(10, 10)),
        ):
            with pytest.raises(TypeError, match="densify"):
                write()
    weight.requires_grad = False
    assert not weight.values.requires_grad and not weight.values.is_inference()


@pytest.mark.parametrize("first", [0, 1])
def test_a_transformer_on_its_fast_path(first):
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), 2).eval()
    for layer in dense.layers[first:].modules():
        if isinstance(layer, nn.Linear):
            _zeroed(layer)
    model, x, is_real = sparsify(copy.deepcopy(dense)), torch.randn(2, 5, 8), torch.arange(5) < torch.tensor([[5], [3]])
    assert len(_sparse_names(model)) == 3 * (2 - first)
    with torch.no_grad():
        assert_close(model(x), dense(x))
        assert_close(*(each(x, src_key_padding_mask=~is_real)[is_real] for each in (model, dense)))
    _assert_alike(model, dense, lambda each: each(x))
    assert repr(densify(model)) == repr(dense) and model.use_nested_tensor


def test_a_jagged_batch():
    dense = _zeroed(nn.Linear(10, 10))
    x = torch.nested.nested_tensor([torch.randn(3, 10), torch.randn(1, 10)], layout=torch.jagged)
    assert_close(*((x + layer(x)).values() for layer in (sparsify(copy.deepcopy(dense)), dense)))


@pytest.mark.full
def test_a_converted_model_compiles_whole():
    torch.compiler.reset()
    model, dense = _twice(lambda: nn.Sequential(_zeroed(nn.Linear(10, 10)), *map(Reader, READS)))
    run, x = torch.compile(lambda each: each(x), backend="aot_eager", fullgraph=True), torch.randn(10, 10)
    _assert_alike(sparsify(model), dense, lambda each: run(each) if each is model else each(x))


# Checkpoints


def _through_torch(model, folder):
    torch.save(model.state_dict(), folder / "model.pt")
    return torch.load(folder / "model.pt")


def _through_safetensors(model, folder):
    safetensors.torch.save_model(model, folder / "model.safetensors")
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("through", [_through_torch, _through_safetensors])
def test_a_checkpoint_loads_into_a_dense_model(through, device, tmp_path):
    def build():
        return _tied().extend(_mlp())

    model, tokens = build(), torch.arange(10)
    _masked(model[4]), _masked(model[6], 0.3)
    state = through(sparsify(model), tmp_path)
    with torch.device(device):
        fresh, keys = build(), list(state)
    fresh[4].requires_grad_(False)
    with pytest.raises(RuntimeError, match="Unexpected"):
        load_sparse(fresh, state | {"other": tokens})
    assert {p.device.type for p in fresh.parameters()} == {device} and not _sparse_names(fresh)
    assert load_sparse(fresh, state) is fresh and list(state) == keys and _sparse_names(fresh) == ["1", "2", "4"]
    assert torch.equal(fresh(tokens), model(tokens)) and prune.is_pruned(fresh[6])
    assert fresh[1].weight is fresh[2].weight and fresh[0].weight is fresh[3].weight
    assert [name for name, p in fresh.named_parameters() if not p.requires_grad] == ["4.bias", "4.weight.values"]
    assert {p.dtype for p in load_sparse(build().double(), state).parameters()} == {torch.float64}


def test_a_weight_that_is_a_transposed_view_saves():
    layer, weight = nn.Linear(10, 6), _zeroed(nn.Linear(6, 10)).weight.data.T
    layer.weight = nn.Parameter(weight)
    loaded = load_sparse(nn.Linear(10, 6), safetensors.torch.load(safetensors.torch.save(sparsify(layer).state_dict())))
    assert torch.equal(loaded.weight().to_dense(), weight)
    assert torch.equal(safetensors.torch.load(safetensors.torch.save(densify(loaded).state_dict()))["weight"], weight)


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_version_loads(version, request):
    saved = torch.load(request.path.parent / f"saved/version{version}_state_dict.pt")
    model = nn.ModuleDict({"plain": nn.Linear(4, 3), "blocked": nn.Linear(4, 3)}).double()
    for layer in load_sparse(model, saved, strict=False).values():
        assert layer(torch.arange(4.0).double()).tolist() == [10, 33, 30] and layer.weight.dtype == torch.float64
    assert densify(model).blocked.weight.tolist() == [[1, 0, 0, 0], [0, 0, 2, 3], [0, 0, 0, 0]]


def test_a_failed_load_changes_nothing():
    source, model, x = _mlp(), _mlp(), torch.randn(10)
    _masked(source[0]), _masked(source[2]), _masked(source[3], 0.1), _parametrized(model[0]), _masked(model[2])
    state, before, parameters = sparsify(source).state_dict(), model(x), list(model.named_parameters())
    wider = sparsify(_masked(nn.Linear(21, 10, bias=False))).state_dict(prefix="2.")
    for damaged, message in [
        (state | wider, "size mismatch for weight"),
        (state | {"3.bias": torch.ones(4)}, "size mismatch for 3.bias"),
        (state | {"2.weight.positions": state["2.weight.positions"][:-1]}, "damaged"),
        (state | {"other": x}, "Unexpected"),
        ({key: state[key] for key in state if key != "3.bias"}, "Missing"),
        ("model.pt", "torch.load"),
    ]:
        with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
            load_sparse(model, damaged)
        assert torch.equal(model(x), before) and not _sparse_names(model)
        assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in parameters]
    with pytest.raises(ValueError, match="Doubled is no plain linear layer"):
        load_sparse(nn.Sequential(Doubled(10, 20)), state)
    assert torch.equal(load_sparse(model, state)(x), source(x))


def _bytes_held(root):
    """In every tensor that can be reached from `root`, and so in plans and prepared calls too."""
    seen, storages, queue = set(), {}, [root]
    for thing in queue:
        if id(thing) not in seen and not isinstance(thing, (type, types.ModuleType)):
            seen.add(id(thing))
            if isinstance(thing, torch.Tensor):
                storages[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
            is_function = isinstance(thing, types.FunctionType)
            queue += [thing.__closure__, thing.__defaults__] if is_function else gc.get_referents(thing)
    return sum(storages.values())


@pytest.mark.parametrize("shape", [(768, 768), (768, 3072), (3072, 768)])
def test_a_tenth_of_the_weights_take_a_sixth_on_disk_and_a_third_in_memory(shape):
    layer = nn.Linear(*shape)
    layer.weight.data *= torch.rand(shape[::-1]) < 0.1
    dense = _bytes_held(layer)
    torch.save(sparsify(layer).state_dict(), file := io.BytesIO())
    assert max(file.tell(), len(safetensors.torch.save(layer.state_dict()))) <= dense / 6
    with torch.inference_mode():
        for tokens in (1, 7, 300):
            layer(torch.ones(tokens, shape[0]))
    assert dense / 4 < _bytes_held(layer) <= dense / 3


def test_values_that_were_pruned_again_come_back_dense():
    layer, x = sparsify(_zeroed(nn.Linear(10, 20))), torch.randn(3, 10)
    prune.l1_unstructured(layer.weight, "values", 0.5)
    expected = layer(x)
    assert_close(densify(layer)(x), expected)
    assert layer.weight.requires_grad and layer.weight.count_nonzero() == 20


def test_a_weight_that_was_read_copies_and_saves_as_a_plain_tensor():
    layer, file = _zeroed(nn.Linear(10, 20)), io.BytesIO()
    expected, weight = layer.weight.detach().clone(), sparsify(layer).weight
    torch.save(weight.data, file)
    file.seek(0)
    for read in (torch.load(file), copy.deepcopy(weight.data), torch.stack(list(weight))):
        assert type(read) is torch.Tensor and torch.equal(read, expected)
    assert len(weight) == 20


def test_a_refused_write_leaves_the_layer_working():
    layer, x = sparsify(_zeroed(nn.Linear(10, 20))), torch.randn(3, 10)
    expected = layer(x)
    with pytest.raises(TypeError, match="densify"):
        layer.weight = nn.Parameter(torch.ones(20, 10))
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.detach().numpy()[0] = 1
    assert_close(layer(x), expected)
