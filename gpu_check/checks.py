"""What must hold on a device. Each check raises if it does not."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

import sparsa
from gpu_check import standin
from gpu_check.cases import CASES, skewed
from sparsa.kernels.backends import forced

# Of an element's size plus the typical size. Half types round the weights of attention before they are summed.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


class Skipped(Exception):
    """The stand-in has nothing like what this check needs."""


@contextlib.contextmanager
def _cuda_waits() -> Iterator[list[str]]:
    found: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


def waits(device: torch.device) -> contextlib.AbstractContextManager[list[str]]:
    """Lists, once it ends, each wait for `device`."""
    return _cuda_waits() if device.type == "cuda" else standin.waits()


def kernel(device: torch.device, name: str) -> None:
    """A case and its gradients equal the reference's in double precision. Warm, it gives the same bits, unwaited."""
    case = CASES[name]
    pattern, operands = inputs = case.inputs(small=device.type != "cuda")
    with forced("reference"):
        expected = case.on("cpu", (pattern, [x.double() if x.is_floating_point() else x for x in operands]))()
    call = case.on(device, inputs)
    first = call()
    with waits(device) as found:
        second = call()
    assert not found, f"a warm call waits: {found}"
    tolerance = _TOLERANCES.get(torch.float16 if case.allows_tf32 else case.dtype, 0)
    for actual, again, wanted in zip(first, second, expected, strict=True):
        assert torch.equal(actual, again), "two calls differ"
        typical = float(wanted.double().square().mean().sqrt())
        torch.testing.assert_close(actual.cpu().to(wanted.dtype), wanted, rtol=tolerance, atol=tolerance * typical)


def _step(edges: torch.Tensor, weights: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    A = sparsa.from_coo(edges, weights, shape=(len(x), len(x))) + sparsa.eye(len(x), device=x.device)
    scale = A.sum(1).rsqrt()
    return torch.autograd.grad(((scale[:, None] * A * scale) @ x).sum(), weights)[0]


def new_graph(device: torch.device) -> None:
    """A GCN's step, on a graph that it has not seen, waits at most twice."""
    inputs = torch.randint(20, (2, 100)), torch.rand(100, requires_grad=True), torch.randn(20, 16)
    moved = [x.to(device) for x in inputs]
    with waits(device) as found:
        gradient = _step(*moved)
    assert len(found) <= 2, found
    with forced("reference"):
        torch.testing.assert_close(gradient.cpu(), _step(*inputs))


def _training(device: torch.device) -> tuple[sparsa.SparseTensor, torch.Tensor]:
    if device.type != "cuda":
        raise Skipped
    pattern = skewed(small=False).to(device)
    values, x = (
        torch.randn(shape, device=device, requires_grad=True) for shape in (pattern.nnz, (pattern.shape[1], 32))
    )
    return sparsa.SparseTensor(pattern, values), x


def _gradients(A: sparsa.SparseTensor, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad((A.softmax(1) @ x).square().sum(), [A.values, x])


def cuda_graph(device: torch.device) -> None:
    """A warm training step can be captured, and replays rightly after the cache is cleared."""
    (A, x), stream, graph = _training(device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _gradients(A, x)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured = _gradients(A, x)
    sparsa.clear_cache()
    torch.cuda.empty_cache()
    x.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, captured, _gradients(A, x)))


def two_streams(device: torch.device) -> None:
    """A plan that a busy stream has yet to build is not read early by another."""
    A, x = (operand.detach() for operand in _training(device))
    expected, busy = sparsa.from_coo(A.indices, A.values, A.shape) @ x, torch.ones(8192, 8192, device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            busy @ busy
        A @ x
    with torch.cuda.stream(torch.cuda.Stream()):
        actual = A @ x
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)


def loading(device: torch.device) -> None:
    """A batch from a loader moves without waiting."""
    A = sparsa.random((30, 20), nnz=50).T
    (batch,) = torch.utils.data.DataLoader([A, A], batch_size=2, pin_memory=device.type == "cuda")
    with waits(device) as found:
        moved = batch.to(device, non_blocking=True)
    assert not found, found
    assert device.type != "cuda" or batch.values.is_pinned()
    assert torch.equal(moved[1].to_dense().cpu(), A.to_dense())


SCENARIOS = [new_graph, loading, cuda_graph, two_streams]
