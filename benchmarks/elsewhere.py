"""Peers that need another torch, and so run in another environment: pyg-lib and torch_cluster.

`make pyg-peers` builds it, and `SPARSA_PYG_PYTHON` names its Python. One process there serves every contest. It times
its own calls, so that no peer pays for the pipe. This file runs on both sides, and so never imports sparsa.
"""

import functools
import itertools
import os
import pickle
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.mkl_on_amd import lift_vendor_check

if __name__ == "__main__":
    lift_vendor_check()  # before torch loads

import torch

VARIABLE = "SPARSA_PYG_PYTHON"
_SPIN = 0.01  # seconds for which a side's idle threads may still take the cores from the other's
_numbers = itertools.count()
_dropped: list[int] = []  # peers that the other side may forget


@functools.cache
def _server() -> subprocess.Popen:
    if not os.environ.get(VARIABLE):
        raise LookupError(f"skipped, as {VARIABLE} is not set: see `make pyg-peers`")
    ours = "PYTHONPATH", "MKL_THREADING_LAYER"
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    environment["KMP_BLOCKTIME"] = str(int(_SPIN * 1e3))  # LLVM's OpenMP spins for 200 ms by default
    command, pipe = [os.environ[VARIABLE], "-m", __name__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, cwd=Path(__file__).parent.parent)


class Elsewhere:
    """A peer for a `Contest`: the call that `make(*arguments)` returns, made once in the other environment.

    `make` is a function of a module that does not import sparsa. Its arguments and the call's result are pickled.
    """

    def __init__(self, make: Callable[..., Callable[[], Any]], *arguments: Any) -> None:
        self.number, self.recipe = next(_numbers), functools.partial(make, *arguments)
        self.is_made = False

    def __del__(self) -> None:
        _dropped.append(self.number)

    def _ask(self, warm_ups: int, repeats: int | None) -> Any:
        server, recipe = _server(), None if self.is_made else self.recipe
        dropped = [_dropped.pop() for _ in range(len(_dropped))]
        request = self.number, pickle.dumps(recipe), dropped, torch.get_num_threads(), warm_ups, repeats
        pickle.dump(request, server.stdin)
        server.stdin.flush()
        failure, answer = pickle.load(server.stdout)
        if failure:
            raise RuntimeError(failure)
        self.is_made = True
        return answer

    def __call__(self) -> Any:
        return self._ask(0, None)

    def seconds(self, repeats: int, warm_up: bool) -> float:
        """The mean time of a call, on as many threads as torch has here."""
        time.sleep(_SPIN)
        seconds = self._ask(warm_up, repeats)
        time.sleep(_SPIN)
        return seconds


def _mean_seconds(call: Callable[[], Any], warm_ups: int, repeats: int) -> float:
    for _ in range(warm_ups):
        call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _serve() -> None:
    warnings.simplefilter("ignore")
    replies, calls = os.fdopen(os.dup(1), "wb"), {}
    os.dup2(2, 1)  # what a peer prints must stay out of the pipe
    while sys.stdin.buffer.peek(1):
        number, recipe, dropped, threads, warm_ups, repeats = pickle.load(sys.stdin.buffer)
        calls = {known: call for known, call in calls.items() if known not in dropped}
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        try:
            call = calls[number] = calls.get(number) or pickle.loads(recipe)()
            reply = pickle.dumps((None, call() if repeats is None else _mean_seconds(call, warm_ups, repeats)))
        except Exception as error:
            reply = pickle.dumps((f"{type(error).__name__}: {error}", None))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
