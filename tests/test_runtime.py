"""Kept plans, threads, and Numba's disk cache."""

import gc
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import check, dense, run_python, skewed

import sparsa

PRODUCT = "import torch, sparsa; print((sparsa.eye(3) @ torch.ones(3, 2)).sum().item())"


@pytest.mark.parametrize("first_use", ["inference_mode", "grad", "vmap"])
def test_plans_first_built_under_a_mode_serve_later_training(first_use):
    A, x = skewed(30, 20, 100, 10), torch.randn(20, 3, dtype=torch.float64)

    def loss(x):
        return (A.T @ (A.coalesce() @ x)).sum()

    {"inference_mode": torch.inference_mode()(loss), "grad": torch.func.grad(loss), "vmap": torch.vmap(loss, 1)}[
        first_use
    ](x)
    loss(x.requires_grad_()).backward()
    check(x.grad, (dense(A).T @ dense(A)).sum(0)[:, None].expand(20, 3))


def test_a_pattern_owns_its_indices_and_values_are_never_stale():
    indices, values, x = torch.tensor([[1, 0], [0, 1]], dtype=torch.int32), torch.tensor([2.0, 3]), torch.ones(2)
    A = sparsa.from_coo(indices, values)
    for _ in range(3):
        A @ x, A.T @ x, A @ A
    for handed_out in (indices, A.indices, *A.csr()[:2], A.to_torch()._indices()):
        handed_out.fill_(99)
    values.data.mul_(10)
    assert ((A @ x).tolist(), (A.T @ x).tolist(), (A @ A).values.tolist()) == ([30, 20], [20, 30], [600, 600])


@pytest.mark.parametrize(
    "combine", [torch.matmul, torch.add, torch.mul, sparsa.kron, lambda A, B: sparsa.spspmm(A, A, B)]
)
def test_plans_keep_neither_pattern_alive(combine):
    gc.disable()
    try:
        for dropped in (0, 1):
            pair = [sparsa.random((20, 20), 0.2) for _ in range(2)]
            combine(*pair), pair[dropped].T @ torch.ones(20, 4)
            watched = weakref.ref(pair.pop(dropped).pattern.plans)
            assert watched() is None
    finally:
        gc.enable()


def test_python_threads_share_a_pattern(threads):
    threads(2)
    A, x = skewed(3000, 3000, 50_000), torch.randn(3000, 8, dtype=torch.float64)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: A.T @ (A @ x) + (A @ A.tril()).sum(1, keepdim=True), range(18)))
    check(results[0], dense(A).T @ (dense(A) @ x) + (dense(A) @ dense(A).tril().sum(1, keepdim=True)))
    assert all(torch.equal(results[0], result) for result in results)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")
def test_thread_count_is_honoured_and_triton_is_not_imported():
    code = """
        import os, sys, torch, sparsa
        torch.set_num_threads(1)
        A, x = sparsa.eye(50_000), torch.ones(50_000, 16)
        sparsa.eye(2) @ x[:2]
        counts = [len(os.listdir("/proc/self/task"))]
        for threads in (1, 3):
            torch.set_num_threads(threads)
            counts[0] = len(os.listdir("/proc/self/task"))
            A @ x
            print(torch.get_num_threads(), len(os.listdir("/proc/self/task")) - counts[0], end=" ")
        print("triton" in sys.modules)
    """
    assert run_python(code) == "1 0 3 2 False"


def test_kernels_are_cached_until_any_source_changes(tmp_path):
    shutil.copytree(Path(sparsa.__file__).parent, tmp_path / "sparsa", ignore=shutil.ignore_patterns("__pycache__"))
    code = "from sparsa.kernels.cpu import ordering; import torch; print(ordering(torch.ones(1, 2).int()))"
    logs = []
    for edit in ("", "", "\n"):
        with open(tmp_path / "sparsa/kernels/cpu/pointers.py", "a") as helper:
            helper.write(edit)
        logs.append(run_python(code, PYTHONPATH=str(tmp_path), NUMBA_DEBUG_CACHE="1", NUMBA_CACHE_DIR=None))
    assert ["data saved" in log for log in logs] == [True, False, True]


def test_runs_with_no_compiler_and_no_writable_folder(tmp_path):
    shutil.copytree(Path(sparsa.__file__).parent, tmp_path / "sparsa", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "sparsa/kernels/cpu/__pycache__").touch()  # a file in the folder's place stops root too
    nowhere = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": None, "PATH": ""}
    assert run_python(PRODUCT, PYTHONPATH=str(tmp_path), **nowhere) == "6.0"
