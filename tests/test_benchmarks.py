"""What makes the benchmark fair. No test asserts a time."""

import functools
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import run_python

import sparsa
from benchmarks import elsewhere, inputs
from benchmarks.checking import digest, relative_error
from benchmarks.harness import Contest, race

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


def test_every_peer_is_checked_and_one_that_fails_is_named():
    x = torch.ones(4)
    peers = {"right": lambda: x + x, "wrong": lambda: x, "nan": lambda: x * torch.nan, "broken": lambda: x[9]}
    outcome = race(Contest("sum", lambda: 2 * x, peers, peer_threads=1), "cpu", 0)
    assert set(outcome.failed) == {"broken", "wrong", "nan"} and "IndexError" in outcome.failed["broken"]
    assert outcome.peer == "right" and not outcome.differing
    assert set(race(Contest("sum", lambda: 3 * x, peers, peer_threads=1), "cpu", 0).differing) == {
        "right",
        "wrong",
        "nan",
    }


def test_a_peer_runs_on_one_thread_too():
    counts, before = set(), torch.get_num_threads()
    peers = {"compiled": lambda: counts.add(torch.get_num_threads()) or 1.0}
    race(Contest("threads", lambda: 1.0, peers, peer_threads=2), "cpu", 0)
    assert counts == {1, 2} and torch.get_num_threads() == before


def test_first_never_sees_a_pattern_twice():
    A, seen = sparsa.random((5, 5), 0.5), []
    contest = Contest(
        "tril", lambda A: seen.append(A) or A.tril(), {"dense": A.to_dense().tril}, lambda: inputs.fresh(A)
    )
    outcome = race(contest, "cpu", 0)
    assert not outcome.differing and len({id(B.pattern) for B in seen}) == len(seen) > 3
    assert len(race(contest, "cpu", 0, again=True).ours) == 2


def test_sparse_results_are_compared_by_meaning():
    A = sparsa.from_coo([[2, 0, 2], [1, 3, 1]], [1.0, 2, 3], (4, 4))
    for same in (A.to_dense(), A.to_scipy(), A.to_torch(torch.sparse_csc), A.with_blocksize(2), A.with_dense_dim(1)):
        assert relative_error(digest(A), digest(same)) < 1e-6
    for other in (A.T, A.flip(0), A.tril(), 1.01 * A, A[:3]):
        assert relative_error(digest(A), digest(other)) > 1e-3


@pytest.mark.full
@pytest.mark.skipif(not (shutil.which("cc") and torch.backends.mkl.is_available()), reason="needs cc and MKL")
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU")
def test_mkl_takes_its_vector_kernels_on_any_vendor():
    code = """
        from benchmarks.mkl_on_amd import lift_vendor_check
        assert lift_vendor_check()
        import torch
        from benchmarks.peers import describe_mkl
        with torch.backends.mkl.verbose(torch.backends.mkl.VERBOSE_ON):
            torch.ones(99, 99) @ torch.ones(99, 99)
        print(describe_mkl())
    """
    root = str(Path(__file__).parent.parent)
    output = run_python(f"\n        import sys; sys.path.append({root!r})" + code)
    assert output.count("Advanced Vector Extensions") == 2 - ("not installed" in output)


@pytest.mark.full
def test_a_peer_runs_in_another_environment_or_is_skipped_by_name(monkeypatch):
    x = torch.ones(4)
    peers = {
        "far": elsewhere.Elsewhere(functools.partial, torch.add, x, x),
        "broken": elsewhere.Elsewhere(functools.partial, torch.add),
    }
    contest = Contest("sum", lambda: 2 * x, peers, peer_threads=1)
    monkeypatch.delenv(elsewhere.VARIABLE, raising=False)
    assert elsewhere.VARIABLE in race(contest, "cpu", 0).failed["far"]
    monkeypatch.setenv(elsewhere.VARIABLE, sys.executable)
    outcome = race(contest, "cpu", 0)
    assert outcome.peer == "far" and not outcome.differing and "TypeError" in outcome.failed["broken"]
    elsewhere._server().communicate()
    elsewhere._server.cache_clear()
