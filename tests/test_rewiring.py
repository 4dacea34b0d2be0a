"""`SparseParameter.rewire`."""

import copy
from collections import defaultdict

import pytest
import rigl
import torch
from support import KINDS, make, matrix
from test_modules import run_on_two_ranks
from torch import optim

import sparsa
from sparsa.nn import SparseLinear, SparseParameter

A = matrix([[1, 0, 2], [0, 3, 4]])
PATTERNS = {  # and the entry of A that each of theirs was
    "same size": (sparsa.Pattern([[1, 0, 0, 1], [2, 1, 0, 1]], (2, 3)), [3, None, 0, 2]),
    "larger": (sparsa.Pattern([[0, 0, 1, 1, 1], [1, 2, 0, 1, 2]], (2, 3)), [None, 1, None, 2, 3]),
    "smaller": (sparsa.Pattern([[1], [2]], (2, 3)), [3]),
}


def _step(weight, optimizer):
    def loss():
        optimizer.zero_grad()
        (total := (weight.values - 9).square().sum()).backward()
        return total

    return optimizer.step(loss)


def _carried(old, sources):
    return torch.stack([torch.zeros_like(old[0]) if source is None else old[source] for source in sources])


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_repeats_pair_off_in_order_and_the_rest_add_up(kind, dtype):
    old, new = make(kind, dtype), make(kind._replace(nnz=2 * kind.nnz))
    slots, expected = defaultdict(list), torch.zeros_like(new.values, dtype=dtype)
    for slot, position in enumerate(map(tuple, new.indices.T.tolist())):
        slots[position].append(slot)
    for position, value in zip(map(tuple, old.indices.T.tolist()), old.values):
        if free := slots[position]:
            expected[free.pop(0) if len(free) > 1 else free[0]] += value
    weight = SparseParameter(old, requires_grad=False)
    assert torch.equal(weight.rewire(old.pattern).values, old.values)
    assert weight.rewire(new).pattern is new.pattern
    torch.testing.assert_close(weight().values, expected)


@pytest.mark.parametrize("change", PATTERNS)
@pytest.mark.parametrize(
    "build",
    [
        lambda values: optim.SGD(values, 0.1, momentum=0.9),
        lambda values: optim.AdamW(values, amsgrad=True, fused=True),
        *(optim.Adagrad, optim.Adadelta, optim.Adafactor, optim.ASGD, optim.NAdam, optim.RMSprop, optim.Rprop),
    ],
)
def test_values_gradients_and_optimizer_state_move(build, change):
    weight, (pattern, sources) = SparseParameter(A), PATTERNS[change]
    values, optimizer = weight.values, build(weight.parameters())
    kept_graph = _step(weight, optimizer)
    before, grad, saved = copy.deepcopy(optimizer.state[values]), values.grad, weight.state_dict()
    old = values.detach().clone()
    with torch.inference_mode():
        weight.rewire(pattern, optimizer)
    assert weight.values is values and torch.equal(values, _carried(old, sources))
    assert torch.equal(values.grad, _carried(grad, sources)) and kept_graph.grad_fn is not None
    expected = {name: _carried(each, sources) if each.ndim else each for name, each in before.items()}
    torch.testing.assert_close(optimizer.state[values], expected, rtol=0, atol=0)
    assert _step(weight, optimizer) > _step(weight, optimizer)
    weight.load_state_dict(saved)
    assert weight.pattern == A.pattern and torch.equal(values, old)


def test_lbfgs_starts_afresh():
    weight = SparseParameter(A)
    _step(weight, optimizer := optim.LBFGS(weight.parameters()))
    _step(weight.rewire(PATTERNS["larger"][0], optimizer), optimizer)
    torch.testing.assert_close(weight.values, torch.full((5,), 9.0))


def test_a_layer_of_masked_blocks_trains_its_new_ones():
    layer = SparseLinear(matrix([[1, 0, 0, 0], [0, 0, 2, 3]]), bias=False, blocksize=(1, 2))
    layer.weight.rewire(sparsa.Pattern([[0, 0], [1, 0]], (2, 4), (1, 2)))
    layer(torch.tensor([1.0, 10, 100, 1000])).sum().backward()
    assert layer.weight.values.flatten().tolist() == [0, 0, 1, 0]
    assert layer.weight.values.grad.flatten().tolist() == [100, 1000, 1, 0]


def test_a_backward_pass_from_before_is_refused():
    layer = SparseLinear(A)
    loss = layer(torch.ones(3, requires_grad=True)).sum()
    layer.weight.rewire(PATTERNS["same size"][0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_does_not_fit_changes_nothing():
    weight, pattern = SparseParameter(A), PATTERNS["larger"][0]
    for arguments, error, message in [
        ((A.T.pattern,), ValueError, "shape"),
        ((A.with_blocksize((1, 3)),), ValueError, "block size"),
        ((A.to_dense(),), TypeError, "Pattern"),
        ((pattern, "Adam"), TypeError, "Optimizer"),
        ((pattern, optim.Adam(SparseParameter(A).parameters())), ValueError, "does not hold"),
    ]:
        with pytest.raises(error, match=message):
            weight.rewire(*arguments)
    assert weight.pattern is A.pattern and torch.equal(weight.values, A.values)


def test_rigl_grows_the_steepest_absent_weights(monkeypatch):
    monkeypatch.setattr(rigl, "BAND", 4)
    kept, x, slopes = sparsa.random((10, 7), 0.3), torch.randn(5, 7), torch.randn(5, 10)
    expected = ((slopes.T @ x).abs() * (kept.to_dense() == 0)).flatten().topk(30).indices
    assert torch.equal(rigl.steepest_absent(kept, x, slopes, 30), expected)


@pytest.mark.full
def test_rigl_beats_a_fixed_pattern_of_the_same_size(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["rigl.py", "--steps", "60", "--every", "5"])
    rigl.main()
    fixed, rewired = (line.strip("%").split() for line in capsys.readouterr().out.splitlines())
    assert fixed[1] == rewired[1] and float(rewired[-1]) > float(fixed[-1]) + 5


@pytest.mark.full
def test_ddp_follows_a_rewiring(tmp_path):
    code = """
from torch.nn.parallel import DistributedDataParallel as DDP

def work(rank):
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.eye(2).roll(rank, 0)
    wrapped = DDP(sparsa.nn.sparsify(layer, min_sparsity=0.5), gradient_as_bucket_view=True)
    for columns in ([0, 1], [1, 0], [1, 1], [0]):
        layer.weight.rewire(sparsa.Pattern([[0, 1][: len(columns)], columns], (2, 2)))
        wrapped = wrapped if len(columns) == 2 else DDP(layer)
        layer.zero_grad(set_to_none=False)
        wrapped(torch.tensor([1.0, 10]) * (rank + 1)).sum().backward()
        assert layer.weight.values.grad.tolist() == [1.5 * 10**column for column in columns]
    return wrapped
"""
    run_on_two_ranks(code, tmp_path)
