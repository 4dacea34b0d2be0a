"""Kept plans and threads."""

import ctypes
import gc
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import check, dense, run_python, skewed

import sparsa
from sparsa.kernels.cpu import threads as cpu_threads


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
        from sparsa.kernels.cpu import threads
        threads._quota = 3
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


def test_without_gnu_openmp_several_threads_give_the_same_bits(threads, monkeypatch):
    A, x = skewed(3000, 3000, 50_000), torch.randn(3000, 8, dtype=torch.float64)
    threads(1)
    expected = A @ x
    monkeypatch.setattr(cpu_threads, "_parallel", None)
    monkeypatch.setattr(cpu_threads, "_quota", 3)
    threads(8)
    assert cpu_threads.thread_count(100) == 3
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda _: torch.equal(A @ x, expected), range(30)))
    meeting, met = threading.Barrier(3, timeout=30), []
    _run_in_python(lambda: met.append(meeting.wait()), 3)
    assert sorted(met) == [0, 1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_a_small_launch_leaves_torchs_threads_alive(threads, monkeypatch):
    monkeypatch.setattr(cpu_threads, "_quota", 4)
    threads(4)
    seen = []
    for count in (4, 2, 4, 3):
        _run_in_python(lambda: seen.append(threading.get_native_id()), count)
    assert (len(seen), len(set(seen))) == (13, 4)


def _run_in_python(work, count):
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: work())
    cpu_threads.run_on_threads(ctypes.cast(function, ctypes.c_void_p).value, 0, count)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="sends a signal to one thread")
def test_ctrl_c_waits_for_the_threads_that_are_in_a_kernel(monkeypatch):
    monkeypatch.setattr(cpu_threads, "_parallel", None)
    caller, meeting, done = threading.get_ident(), threading.Barrier(2, timeout=30), []

    def work():
        meeting.wait()
        if threading.get_ident() != caller:
            time.sleep(0.2)
            signal.pthread_kill(caller, signal.SIGUSR1)
            time.sleep(0.1)
            done.append(True)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        _run_in_python(work, 2)
    signal.signal(signal.SIGUSR1, before)
    assert done


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, sys.maxsize),
        ("0::/pod/app", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "300000 100000"}, 3),
        ("2:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "10"}, 5),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, sys.maxsize),
        (None, {}, sys.maxsize),
    ],
)  # fmt: skip
def test_a_containers_limit_is_read(tmp_path, membership, files, quota):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_threads.cpu_quota(tmp_path / "membership", tmp_path) == quota
