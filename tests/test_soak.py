"""Long loops keep no more than the cache's budget. The bytes are those of the live tensors, not sparsa's own count."""

import gc

import pytest
import torch
from support import Kind, make, numbers
from table import TABLE, Info

import sparsa

BUDGET, STEPS = 100_000, 10  # a step derives 15 KB or more, so a loop that keeps them all passes the budget


@pytest.fixture(autouse=True)
def _budget():
    sparsa.clear_cache()
    before = sparsa.set_cache_budget(BUDGET)
    gc.collect()
    gc.freeze()  # hides what lives now from the count
    yield
    gc.unfreeze()
    sparsa.set_cache_budget(before)


def _live_bytes():
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in (x.untyped_storage() for x in tensors)}.values())


def _check_flat(loop, steps=STEPS):
    """Beyond the plans that a short loop leaves on the patterns that it holds, a long one keeps at most the budget."""
    loop(range(2))
    sparsa.set_cache_budget(0)
    own = _live_bytes()
    sparsa.set_cache_budget(BUDGET)
    loop(range(2, 2 + steps))
    assert _live_bytes() - own <= BUDGET


def _trained(run, *operands):
    """The result, after a backward pass has built its plans too."""
    out = run(*(x.detach().requires_grad_() for x in operands))
    if out.requires_grad:
        (out.values if isinstance(out, sparsa.SparseTensor) else out).sum().backward()
    return out.detach()


def test_the_count_sees_what_is_kept():
    A, kept = make(Kind((300, 300), nnz=2000)), []
    with pytest.raises(AssertionError):
        _check_flat(lambda steps: kept.extend(A.tril(k).pattern for k in steps), 3 * STEPS)


QUICK = "add matmul spspmm attention picks softmax block kron".split()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in TABLE]
)
def test_every_operation(name):
    row = TABLE[name]
    kind = Kind((300, 4, 6), (2,) if row.only == "hybrid" else (), nnz=1500)

    def others():
        specs = row.extras(Info(kind))
        return [make(spec._replace(nnz=400)) if isinstance(spec, Kind) else numbers(spec) for spec in specs]

    first, B, fixed = make(kind), make(kind._replace(nnz=40)), others()

    def loop(steps):
        X = first
        for _ in steps:
            _trained(row.run, first, *others())
            out = _trained(row.run, X, *fixed)
            can_follow = isinstance(out, sparsa.SparseTensor) and out.pattern.shape == X.pattern.shape
            can_follow = can_follow and out.shape == X.shape and not out.blocksize
            X = (out if can_follow else X).tanh().flip(0) + B  # a new pattern, derived from the last

    _check_flat(loop)


def _attend(A, count):
    q = numbers((count, len(A), 1, 2))
    return sparsa.attention(A.pattern, q, q, q) + 0 * A.values[0]


# Calls on a square matrix, with a number that is new each time.
WITH_ARGUMENT = {
    "tril": lambda A, k: A.tril(k),
    "diagonal": lambda A, k: A.diagonal(k),
    "resize": lambda A, k: A.resize((300 + k, 300 + k)),
    "resize_then_multiply": lambda A, k: A.resize((5000 + k, 5000 + k)).T @ numbers((5000 + k, 2)),
    "resize_then_reduce": lambda A, k: A.resize((5000 + k, 5000 + k)).amax(1),
    "resize_then_softmax": lambda A, k: A.resize((5000 + k, 5000 + k)).softmax(0),
    "unsqueeze_then_sum": lambda A, k: A.reshape(*[1] * (k % 6), 300, *[1] * (k // 6), 300).sum(-1),
    "slice": lambda A, k: A[k:, k:],
    "rows": lambda A, k: A[torch.arange(k, 300)],
    "columns": lambda A, k: A[:, torch.arange(k, 300)],
    "reshape": lambda A, k: A.resize((300, 300 + k)).reshape(300 + k, 300),
    "expand": lambda A, k: A.expand(k + 1, 300, 300),
    "blocks": lambda A, k: A.resize(((k + 1) * 300, 300)).with_blocksize((k + 1, 1)),
    "width": lambda A, k: A @ numbers((300, 16 * k + 16)),
    "batch_of_operands": lambda A, k: A @ numbers((k + 1, 300, 2)),
    "batch_of_extremes": lambda A, k: sparsa.spmm(A, numbers((k + 1, 300, 2)), "max"),
    "batch_of_samples": lambda A, k: sparsa.sddmm(A, numbers((k + 1, 300, 2)), numbers((2, 300))),
    "batch_of_scales": lambda A, k: A * numbers((k + 1, 1, 1)),
    "batch_of_queries": lambda A, k: _attend(A, k + 1),
    "vmap": lambda A, k: torch.vmap(lambda x: A @ x)(numbers((k + 1, 300, 2))),
    "eye": lambda A, k: sparsa.eye(3000 + k, dtype=A.dtype) @ A.resize((3000 + k, 300)),
    "pool": lambda A, k: sparsa.pool(A.values[:, None], [k, A.nnz - k]),
    "cat": lambda A, k: sparsa.cat([A] * (k + 1)),
}


@pytest.mark.parametrize("name", WITH_ARGUMENT)
def test_changing_arguments(name):
    A = make(Kind((300, 300), nnz=2000))

    def loop(steps):
        for k in steps:
            _trained(lambda A, k=k: WITH_ARGUMENT[name](A, k), A)

    _check_flat(loop, 3 * STEPS)


@pytest.mark.parametrize("step", ["0.9 * X + 0.1 * B", "P @ X", "X.T.coalesce()", "X.flip(0)", "(X * X.T) + B"])
def test_results_fed_back(step):
    first, B = (make(Kind((300, 300), nnz=2000)) for _ in range(2))
    P = sparsa.from_coo([torch.arange(300), torch.randperm(300)], numbers(300).sign())

    def loop(steps):
        X = first
        for _ in steps:
            X = eval(step, {"X": X, "B": B, "P": P})

    _check_flat(loop, 3 * STEPS)
