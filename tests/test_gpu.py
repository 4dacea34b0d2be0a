"""The GPU path with no GPU: exact compiles for real cards, and runs on the stand-in device."""

import gc
import importlib.metadata
import importlib.util
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import Mock, call

import pytest
import torch

import sparsa
from gpu_check.__main__ import JOBS, main, report
from gpu_check.cases import tall
from gpu_check.compiles import CARDS, compile_for, pretending
from gpu_check.runner import run
from sparsa.errors import warn_slow
from sparsa.kernels import backends
from sparsa.kernels.compressed import Rows
from sparsa.kernels.streams import StreamOrder

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


def test_the_largest_kernel_fits_the_smallest_card():
    found = compile_for(75, "block attention of 128, float16")
    assert {needs.kernel for needs in found} == {"block_attention.forward", "block_attention.backward"}
    assert all(0 < needs.shared <= CARDS[75] * 1024 for needs in found)


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_and_fits(card):
    found, sources = compile_for(card), (Path(sparsa.__file__).parent / "kernels" / "gpu").glob("*.py")
    kernels = {
        f"{path.stem}.{name}" for path in sources for name in re.findall(r"@kernel\ndef _(\w+)", path.read_text())
    }
    assert kernels <= {needs.kernel for needs in found}
    for needs in found:
        assert needs.shared <= CARDS[card] * 1024 and not needs.has_atomics, needs
        if card >= 80 and needs.kernel.startswith("block") and re.search("float16|TF32", needs.case):
            assert needs.uses_tensor_cores, needs


def _python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("marks", ["not full", pytest.param("full", marks=pytest.mark.full)])
def test_operations_on_a_device(marks):
    result = _python("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/on_device.py", "-m", marks)
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.full
def test_the_gpu_check(tmp_path):
    path, has_gpu = tmp_path / "report.md", torch.cuda.is_available()
    result = _python("gpu_check", "--report", str(path), *[] if has_gpu else ["--rehearse"])
    assert result.returncode == 0, result.stderr + path.read_text()
    assert f"torch {importlib.metadata.version('torch')}" in path.read_text()
    assert path.read_text().count("| ok |") == len(JOBS) - (0 if has_gpu else 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_check_fails_with_no_gpu(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="No GPU"):
        main()


def _crash(device):
    os._exit(1)


def _raise(device):
    raise ValueError("a wrong number")


@pytest.mark.full
def test_one_failure_does_not_stop_the_rest():
    outcomes = list(run({"crash": _crash, "raise": _raise, "name": str}, True, 300))
    assert [outcome.status for outcome in outcomes] == ["FAILED", "FAILED", "ok"]
    assert "a wrong number" in report([], outcomes) and outcomes[2].note == "standin:0"
    assert [outcome.status for outcome in run({"late": str}, True, 0)] == ["NOT RUN"]


@pytest.mark.parametrize(
    "lengths",
    [[64], [65], [0, 65, 0, 3], [65] * 40, [1] * 500, [70_000, 0, 130, 64, 2], [3_000_000, 5]],
    ids=lambda x: f"{len(x)}-{max(x)}",
)
def test_a_schedule_sums_each_slot_once(lengths):
    from sparsa.kernels.gpu.schedule import schedule

    lengths = torch.tensor(lengths)
    indptr = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    x = torch.randint(1, 1000, (int(indptr[-1]),))
    expected, out = [int(part.sum()) for part in x.split(lengths.tolist())], torch.zeros_like(lengths)
    pieces, limit = schedule(Rows(indptr, None, None, len(x), len(x))), 128
    while pieces is not None:
        live, before = pieces.lengths >= 0, torch.nn.functional.pad(x.cumsum(0), (1, 0))
        starts, targets, x = pieces.starts[live], pieces.targets[live], torch.full((pieces.parts,), 10**9)
        sums, is_whole = before[starts + pieces.lengths[live]] - before[starts], targets >= 0
        assert pieces.lengths.max() <= limit and len(targets.unique()) == len(targets)
        out[targets[is_whole]] += sums[is_whole]
        x[~targets[~is_whole]] = sums[~is_whole]
        pieces, limit = pieces.rest, 1024
    assert out.tolist() == expected


def test_a_tall_product_is_spread_over_many_programs():
    from sparsa.kernels.gpu.spgemm import walks

    A, C = tall(small=False), sparsa.from_dense(torch.ones(4, 4)).pattern
    columns = A.plans.rows(A.key([1]), A.key([0]))
    lengths = walks(C.plans.rows(C.key([0]), C.key([1])), columns, columns).lengths
    assert (
        lengths.max() <= 64
        and lengths.clamp(min=0).sum() == torch.minimum(*torch.meshgrid([columns.lengths] * 2, indexing="ij")).sum()
    )


@pytest.mark.full
def test_a_new_scale_or_pattern_compiles_nothing():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        first, *later = pool.submit(_compiles_after_each_attention).result()
    assert first > 0 and later == [first, first]


def _compiles_after_each_attention():
    with pretending(86) as driver:
        counts = []
        for nodes, nnz, scale in ((16, 32, 0.5), (16, 32, 0.25), (17, 35, 1.0)):
            x = torch.ones(nodes, 1, 4)
            sparsa.attention(sparsa.random((nodes, nodes), nnz=nnz).pattern, x, x, x, scale=scale)
            counts.append(len(driver.loaded))
    return counts


def test_with_no_c_compiler_it_says_so_and_falls_back(monkeypatch, tmp_path):
    importlib.import_module("sparsa.kernels.gpu")  # in the interpreter, as the other tests expect it
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(backends, "_lacks_triton", backends._lacks_triton.__wrapped__)
    monkeypatch.setitem(backends.BY_DEVICE, "meta", "gpu")
    warn_slow.cache_clear()
    with pytest.warns(sparsa.SparseEfficiencyWarning, match="C compiler.*install gcc.*plain torch"):
        assert backends.backend_name(torch.empty(1, device="meta")) == "reference"


def test_operators_stay_out_of_compiled_cuda_graphs():
    importlib.import_module("torch._dynamo")  # defines the operators
    assert all(
        torch.Tag.cudagraph_unsafe in getattr(torch.ops.sparsa, name).default.tags for name in ("spmm", "gather")
    )


def test_a_stream_waits_once_for_the_one_that_built_the_plans(monkeypatch):
    first, second, current, plan = Mock(), Mock(), Mock(), Mock(spec=torch.Tensor)
    monkeypatch.setattr(torch.cuda, "current_stream", current)
    current.return_value = first
    A, x = sparsa.random((5, 5), nnz=9), torch.ones(5, 2)
    A.pattern.plans.streams = StreamOrder(A.device, {"rows": (plan, None)})
    with backends.forced("reference"):
        A @ x
        current.return_value = second
        A @ x, A @ x
        assert second.wait_stream.call_args_list == [call(first)]
        current.return_value = first
        A @ x
        assert not first.wait_stream.called
        current.return_value = second
        A.T @ x  # builds the transpose
        current.return_value = first
        A.T @ x
        assert first.wait_stream.call_args_list == [call(second)]
    del A
    gc.collect()
    plan.record_stream.assert_has_calls([call(first), call(second)], any_order=True)


def test_nothing_built_during_a_capture_is_kept(monkeypatch):
    A, x = sparsa.random((5, 5), nnz=9).T, torch.ones(5, 2)
    before = dict(A.pattern.plans._kept)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with backends.forced("reference"):
        torch.testing.assert_close(A @ x, A.to_dense() @ x)
        assert A.tril().pattern is not A.tril().pattern
    assert A.pattern.plans._kept == before and not A.pattern.plans.calls
