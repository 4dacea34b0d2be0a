import importlib.util
import re
from pathlib import Path

import pytest
import torch
from support import run_python, skewed

import sparsa

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
def test_every_kernel_compiles_for_sm_90():
    tests = Path(__file__).parent
    code = f"import runpy, sys; sys.path.insert(0, {str(tests)!r}); runpy.run_module('compile_for_gpu')"
    sources = (Path(sparsa.__file__).parent / "kernels" / "gpu").glob("*.py")
    launched = {path.stem + name for path in sources for name in re.findall(r"launch\(\s*(_\w+)", path.read_text())}
    assert set(run_python(code, "bfloat16", "float32", TRITON_INTERPRET=None).split()) == launched


@needs_gpu
def test_training_step_as_a_cuda_graph():
    A = skewed(dtype=torch.float32).cuda().requires_grad_()
    x = torch.randn(200, 32, device="cuda", requires_grad=True)

    def step():
        return torch.autograd.grad((A.softmax(1) @ x).square().sum(), [A.values, x])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # builds the plans
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured = step()
    x.data.normal_()
    graph.replay()
    assert all(torch.equal(a, b) for a, b in zip(captured, step()))


@needs_gpu
def test_pinning_and_moving():
    A = skewed().T
    (batch,) = torch.utils.data.DataLoader([A, A], batch_size=2, pin_memory=True)
    assert batch.values.is_pinned()
    sparsa.testing.assert_close(batch.to("cuda", non_blocking=True)[1].cpu(), A)
    with pytest.raises(ValueError, match=r"cpu and cuda"):
        A @ torch.ones(300, device="cuda")
