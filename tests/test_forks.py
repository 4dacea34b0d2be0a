"""A forked child computes, whatever its parent was doing. A child that hangs is ended by an alarm."""

import os
import textwrap

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

_START = """
import os, signal, sys, threading, time, torch
torch.set_num_threads(2)

def product():
    import sparsa
    x = torch.ones(100_000, 16).exp()
    assert torch.equal(sparsa.eye(100_000) @ x, x)

def forked(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        print(torch.get_num_threads(), end=" ", flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def _threads_of_children(code):
    return run_python(_START + textwrap.dedent(code))


def test_a_fork_before_during_and_after_the_first_kernel():
    code = """
        import sparsa
        assert "numba" not in sys.modules
        torch.randn(10**6).exp()
        forked(product)

        importing = threading.Thread(target=product)
        importing.start()
        while "numba" not in sys.modules:
            time.sleep(0.001)
        forked(product)
        importing.join()

        from numba.core.compiler_lock import global_compiler_lock
        started = threading.Event()
        def compile_slowly():
            with global_compiler_lock:
                started.set()
                time.sleep(0.3)
        threading.Thread(target=compile_slowly).start()
        started.wait()
        forked(lambda: (sparsa.eye(3).double() @ torch.ones(3, 8).double(), forked(product)))
        product()
    """
    assert _threads_of_children(code) == "2 2 2 2"


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="only Linux tells a process that it was forked")
def test_a_child_that_imports_sparsa_only_after_the_fork():
    code = """
        torch.randn(10**6).exp()
        forked(lambda: (product(), forked(product)))
    """
    assert _threads_of_children(code) == "1 1"


@pytest.mark.full
def test_a_fork_where_openmp_cannot_end_its_pool():
    code = """
        import sparsa
        sparsa.kernels.forks.end_openmp_pool = lambda: False
        A, x = sparsa.eye(100_000), torch.ones(100_000, 16)
        A @ x
        def on_threads_of_its_own():
            product()
            torch.set_num_threads(2)
            assert (A @ x)[-1, -1] == 1
        forked(lambda: (on_threads_of_its_own(), forked(on_threads_of_its_own)))
    """
    assert _threads_of_children(code) == "2 2"
