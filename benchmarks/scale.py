"""`python -m benchmarks.scale [PART ...]`: what is not a race against a peer.

The parts are start-up and overhead, peak memory, bandwidth, growth, a solve of a million unknowns, ranks, and
sizes past 2³¹.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import sparsa
from benchmarks import inputs
from benchmarks.attention import attention_operands, pyg_attention
from benchmarks.harness import peak_bytes


def _seconds(call: Callable[[], object], number: int = 1) -> float:
    call()
    return statistics.median(timeit.repeat(call, number=number, repeat=9)) / number


def startup() -> None:
    code = "import time, torch; t = time.time(); import sparsa; "
    code += "sparsa.eye(9) @ torch.ones(9, 64); print(time.time() - t)"
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first product ever", "first product of a later process"):
            output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": cache})
            print(f"{name}: {float(output):.1f} s after importing torch")
    A, x = sparsa.eye(4), torch.randn(4, 16)
    print(f"a whole call of A @ X on four entries: {_seconds(lambda: A @ x, 2000) * 1e6:.1f} µs")


def _bytes(*things: object) -> int:
    return sum(
        x.nbytes if isinstance(x, torch.Tensor) else x.values.nbytes + x.pattern.raw_coords.nbytes for x in things
    )


def memory() -> None:
    A, matrix = sparsa.random((8192, 8192), 0.05), inputs.power_law(200_000, 5_000_000)
    dense, unsorted, mesh = A.to_dense(), inputs.shuffled(matrix, "cpu"), inputs.ours(inputs.mesh(90), "cpu")
    works = {
        "dense to sparse": (sparsa.from_dense, lambda: (dense,)),
        "sparse to dense": (sparsa.SparseTensor.to_dense, lambda: inputs.fresh(A)),
        "unsorted COO to CSR": (lambda *arrays: sparsa.from_coo(*arrays, matrix.shape).csr(), lambda: unsorted),
        "sparse × sparse": (torch.matmul, lambda: inputs.fresh(mesh, mesh)),
    }
    for name, (call, operands) in works.items():
        result, given = call(*operands()), operands()
        least = _bytes(*given, *(result if isinstance(result, tuple) else [result]))
        print(f"{name}: {(_bytes(*given) + peak_bytes(lambda: call(*given))) / least:.2f}× its input and output")
    for name, matrix in inputs.suite("graphs", largest=1.1e6):
        if name in ("tolokers", "github", "power_law_100k"):
            A, qkv = inputs.ours(matrix, "cpu"), attention_operands(matrix.shape, "cpu")
            calls = lambda: sparsa.attention(A.pattern, *qkv), lambda: pyg_attention(*A.indices, *qkv)
            torch.autograd.grad(calls[0]().square().sum(), qkv)
            ours, theirs = (peak_bytes(lambda: torch.autograd.grad(f().square().sum(), qkv)) / 1e6 for f in calls)
            print(f"attention on {name}: {ours:,.0f} MB, eager PyG {theirs:,.0f} MB")


def bandwidth() -> None:
    """Bytes are the least that any kernel must move: each array once."""
    source = torch.randn(1 << 27)
    target = torch.empty_like(source)
    rate = 2 * source.nbytes / _seconds(lambda: target.copy_(source))
    print(f"copying memory: {rate / 1e9:.0f} GB/s, read and written")
    for name in ("mesh_5M", "power_law_30M"):
        A = inputs.ours(inputs.GENERATED[name][1](), "cpu")
        x, v, structure = torch.randn(len(A), 64), torch.randn(len(A)), 8 * A.nnz + 4 * len(A)
        heads = x.view(-1, 2, 32)
        for label, call, size in (
            ("A @ X", lambda: A @ x, 2 * x.nbytes),
            ("A @ v", lambda: A @ v, 2 * v.nbytes),
            ("sddmm", lambda: sparsa.sddmm(A.pattern, x, x.T), x.nbytes),
            ("attention", lambda: sparsa.attention(A.pattern, heads, heads, heads), 2 * x.nbytes + 4 * A.nnz),
        ):
            print(f"{label} on {name}: {(structure + size) / _seconds(call) / rate:.0%} of that")


def growth() -> None:
    """Each call is the first on its pattern, and so includes its plans."""
    works = {
        "A @ X": lambda A, x: A @ x,
        "sddmm": lambda A, x: sparsa.sddmm(A, x, x.T),
        "attention": lambda A, x: sparsa.attention(A, x[:, None], x[:, None], x[:, None]),
        "A + A.T": lambda A, x: A + A.T,
        "A @ A": lambda A, x: A @ A,
        "A.T.csr()": lambda A, x: A.T.csr(),
    }
    pair = [(inputs.ours(inputs.mesh(side), "cpu"), torch.randn(side**3, 32)) for side in (65, 140)]
    for name, work in works.items():
        calls = [lambda A=A, x=x: work(*inputs.fresh(A), x) for A, x in pair]
        times, peaks = [_seconds(call) for call in calls], [peak_bytes(call) for call in calls]
        print(f"{name}, mesh × 10: time {times[1] / times[0]:.1f}×, memory {peaks[1] / peaks[0]:.1f}×")


def million() -> None:
    """In a process of its own, so that the peak counts everything: torch, the matrix, the factor and the gradient."""
    code = r"""
import re, time, torch
from conductivity import Plate
field = torch.zeros(1000**2, dtype=torch.float64, requires_grad=True)
plate, currents = Plate(1000), torch.ones_like(field)
for call in ("first", "second"):
    start = time.perf_counter()
    plate.potentials(field.exp(), currents).mean().backward()
    peak = int(re.findall(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[0]) * 1024 / 1e9
    print(f"Poisson on 1000² with its gradient, {call} call: {time.perf_counter() - start:.2f} s, {peak:.2f} GB")
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent.parent / "examples", check=True)


def _rank(rank: int, ranks: int, store: str) -> None:
    from sparsa.distributed import balanced_order, shard
    from sparsa.distributed.ranks import from_each_rank

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}{ranks}", world_size=ranks, rank=rank)
    for name, matrix in inputs.suite("graphs"):
        if name not in ("wing_mesh", "github", "mesh_5M"):
            continue
        A, x = inputs.ours(matrix, "cpu"), torch.randn(matrix.shape[1], 64)
        order = balanced_order(A, ranks)
        (S, X), even = map(shard, (A, x)), shard(A[order][:, order])
        seconds = _seconds(lambda: (S @ X, dist.barrier()))
        held = _bytes(S.local, X.to_local()) + peak_bytes(lambda: S @ X)
        fetched, held, *loads = zip(*from_each_rank((S.pattern.fetched_rows, held, S.local.nnz, even.local.nnz), None))
        if rank == 0:
            skews = " to ".join(f"{max(load) * ranks / A.nnz:.2f}" for load in loads)
            print(
                f"{name} × 64, {ranks} ranks: {seconds * 1e3:.1f} ms, "
                f"{sum(fetched) * 256 / 1e6:.2f} MB exchanged, all-gather {(ranks - 1) * x.nbytes / 1e6:.2f} MB, "
                f"{max(held) / 1e6:.0f} MB a rank, relabelling takes the fullest rank from {skews} of the mean"
            )
    dist.barrier()
    dist.destroy_process_group()


def ranks() -> None:
    A, x, most = inputs.ours(inputs.mesh(90), "cpu"), torch.randn(90**3, 64), torch.get_num_threads()
    for threads in (1, most):
        torch.set_num_threads(threads)
        print(f"mesh_5M × 64, unsharded on {threads} threads: {_seconds(lambda: A @ x) * 1e3:.1f} ms")
    with tempfile.TemporaryDirectory() as folder:
        for count in (1, 2, 4):
            torch.multiprocessing.spawn(_rank, (count, folder + "/store"), count)


def wide() -> None:
    """Needs about 20 GB."""
    rows, width = 2**24 + 8, 128
    x = torch.zeros(rows, width, dtype=torch.bfloat16)
    x[-1], x[0] = 3, 1
    A = sparsa.from_coo([[rows - 1, rows - 1, 0], [rows - 1, 0, rows - 1]], torch.ones(3, dtype=x.dtype))
    heads = x.view(rows, 2, 64)
    checks = {
        "A @ X": lambda: (A @ x)[-1, -1] == 4,
        "max": lambda: sparsa.spmm(A, x, "max")[-1, -1] == 3,
        "sddmm": lambda: sparsa.sddmm(A, x, x.T).values.tolist() == [1152, 384, 384],
        "blocks": lambda: (A.with_blocksize(2) @ x)[-1, -1] == 4,
        "attention": lambda: sparsa.attention(A, heads, heads, heads)[-1, -1, -1] == 3,
        "dense and back": lambda: torch.equal(sparsa.from_dense(x).to_dense()[-1], x[-1]),
    }
    _verify(f"a dense operand of {x.numel():,} elements", checks)
    x = heads = None
    count = 2**31 + 1000  # one sparse dimension, as the coordinates of two would take 17 GB
    indices = torch.zeros(1, count, dtype=torch.int8)
    indices[0, -5:] = 1
    A = sparsa.from_coo(indices, indices[0], (2,))
    checks = {
        "A @ X": lambda: A @ torch.tensor([1, 3], dtype=torch.int8) == 15,
        "to_dense": lambda: A.to_dense().tolist() == [0, 5],
        "a slice": lambda: A[1:].reduce("max") == 1,
    }
    _verify(f"{count:,} entries", checks)


def _verify(what: str, checks: dict[str, Callable[[], object]]) -> None:
    for name, check in checks.items():
        start = timeit.default_timer()
        if not check():
            raise AssertionError(f"{name} is wrong with {what}")
        print(f"{name} is right with {what}: {timeit.default_timer() - start:.1f} s", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (startup, memory, bandwidth, growth, million, ranks, wide):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
