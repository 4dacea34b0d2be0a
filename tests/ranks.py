"""What each rank runs in `test_distributed.py`: `python ranks.py CHECK RANK RANKS FOLDER`."""

import datetime
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import dense, skewed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import sparsa
from sparsa import distributed
from sparsa.distributed import from_local, own_rows, shard


def graphs():
    torch.manual_seed(0)
    yield skewed(41, 30, 200, 40)
    yield sparsa.from_coo([[0, 1, 1], [1, 0, 1]], torch.randn(3).double(), (2, 2))  # some ranks own no rows
    yield sparsa.from_coo([[0, 0], [8, 0]], torch.randn(2).double(), (9, 9))  # or no entries
    yield sparsa.random((5, 7), nnz=0, dtype=torch.float64)


def compare(function, A, *shapes):
    """The result, its gradients and their gradients, sharded and in one process."""
    operands, results = [torch.randn(shape, dtype=torch.float64) for shape in shapes], []
    is_mine = (A.indices[0] >= own_rows(len(A)).start) & (A.indices[0] < own_rows(len(A)).stop)
    for split in (lambda x: x, shard, shard):
        S, xs = split(A), [split(x).detach().requires_grad_() for x in operands]
        S = S.with_values(S.values.detach().requires_grad_())
        out = function(S, *xs)
        is_sparse = hasattr(out, "pattern")
        local = out.values if is_sparse else out.to_local() if split is shard else out
        grads = torch.autograd.grad(local.sin().sum(), [S.values, *xs], materialize_grads=True, create_graph=True)
        second = grads[1]
        if torch.__version__ >= "2.13":  # DTensor itself has no second derivative in 2.11
            (second,) = torch.autograd.grad((second.to_local() if split is shard else second).square().sum(), xs[0])
        if split is shard:
            results.append([local, grads[0], *(g.to_local() for g in (*grads[1:], second))])
        else:
            first = local[is_mine] if is_sparse else local[own_rows(len(local))]
            results.append([first, grads[0][is_mine], *(g[own_rows(len(g))] for g in (*grads[1:], second))])
    torch.testing.assert_close(results[1], results[0])
    assert all(map(torch.equal, results[1], results[2]))


def products(folder):
    for A in graphs():
        n, m = A.shape
        compare(lambda A, x: A @ x, A, (m, 5))
        compare(sparsa.matmul, A, (m,))
        compare(lambda A, x: A.T @ x, A, (n, 3))
        compare(lambda A, x, y: sparsa.sddmm(A, x, y.T), A, (n, 3), (m, 3))
        compare(sparsa.attention, A, (n, 2, 4), (m, 2, 4), (m, 2, 3))
        compare(
            lambda A, *qkv: sparsa.attention(A.pattern, *qkv, bias=A.values, scale=2),
            A,
            (n, 1, 4),
            (m, 1, 4),
            (m, 1, 3),
        )


def solves(folder):
    torch.manual_seed(0)
    for n in (23, 1):
        S = sparsa.random((n, n), 0.2, dtype=torch.float64)
        A = (S + S.T).with_diagonal(torch.rand(n).double() + 8)
        for shape in ((n,), (n, 3)):
            compare(lambda A, b: sparsa.linalg.solve(A, b, method="cg"), A, shape)
    A = sparsa.diags([1j, 3.0, -1j], [-1, 0, 1], (9, 9))
    b = shard(torch.ones(9))
    x = sparsa.linalg.solve(shard(A), b, preconditioner=None)
    torch.testing.assert_close(x.full_tensor(), torch.linalg.inv(dense(A)).sum(1))
    sparsa.linalg.solve(shard(A), b, x0=x, rtol=1e-4, maxiter=0)
    for matrix, cause in ((A.tril(), "not Hermitian"), (-A, "not positive definite")):
        with pytest.raises(torch.linalg.LinAlgError, match=cause):
            sparsa.linalg.solve(shard(matrix), b)


def operands(folder):
    A, mesh = next(graphs()), init_device_mesh("cpu", (dist.get_world_size(),))
    x = torch.randn(30, 4, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad((dense(A) @ x).square().sum(), x)
    for placement in (Replicate(), Shard(0), Shard(1)):
        X = distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()
        (shard(A, mesh) @ X).to_local().square().sum().backward()
        torch.testing.assert_close(X.grad.full_tensor(), expected)
    for dtype in (torch.bfloat16, torch.complex64, torch.int32):
        out = (shard(A.sign().to(dtype)) @ shard(x.detach().sign().to(dtype))).to_local()
        assert torch.equal(out, (dense(A).sign() @ x.sign()).to(dtype)[own_rows(41)])
    cancelling = sparsa.from_dense(torch.tensor([[256, 1, 0, 0, 0, -256.0]] * 3).bfloat16())
    for S in (shard(cancelling), shard(cancelling.T).T):
        assert set((S @ shard(torch.ones(6).bfloat16())).to_local().tolist()) <= {1}
    with pytest.raises(TypeError, match="must be a DTensor"):
        shard(A) @ x
    with pytest.raises(ValueError, match="size 30 in dimension 0"):
        shard(A) @ shard(x[1:])


def own_rows_of_any_count(folder):
    A, x, rank = next(graphs()), torch.randn(30, 4, dtype=torch.float64), dist.get_rank()
    uneven = [0, 0, 29, 30][: dist.get_world_size()]
    for rows, cols in ((own_rows(41), own_rows(30)), (slice(*[*uneven, n][rank : rank + 2]) for n in A.shape)):
        mine = A[rows].detach().requires_grad_()
        out = from_local(mine) @ from_local(x[cols])
        torch.testing.assert_close(out.full_tensor(), dense(A) @ x)
        out.to_local().sum().backward()
        torch.testing.assert_close(mine.values.grad, x.sum(1)[mine.indices[1]])


def bytes_received(folder):
    A, x = next(graphs()), torch.randn(30, 4, dtype=torch.float64)
    S, X, own = shard(A), shard(x), range(30)[own_rows(30)]
    needed = {col for col in A[own_rows(41)].indices[1].tolist() if col not in own}
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        S @ X
    assert sum(call.args[0].nbytes for call in exchange.call_args_list) == len(needed) * 4 * 8
    assert S.pattern.fetched_rows == len(needed)
    assert S.values.untyped_storage().nbytes() == S.values.nbytes


def disagreement(folder):
    if dist.get_world_size() > 1:
        is_odd = dist.get_rank() == 1
        for build in (shard, from_local):
            with pytest.raises(ValueError, match=r"rank 0 has .*4\).*rank 1 has .*5\)"):
                build(sparsa.eye(4, 4 + is_odd))
        with pytest.raises(ValueError, match="rank 1 has a NoneType"):
            shard(None if is_odd else sparsa.eye(4))
    with pytest.raises(ValueError, match="block_diag"):
        shard(sparsa.eye(4)[None])


def _state():
    return {f"A{n}": shard(A) for n, A in enumerate(graphs())}


def save(folder):
    distributed.save(folder / "saved", {"stale": shard(sparsa.eye(3))})
    distributed.save(folder / "saved", _state() | {"step": torch.tensor(7), "in": {"A": shard(sparsa.eye(5)), "n": 3}})
    dcp.save(_state(), checkpoint_id=folder / "plain")


def load(folder):
    loaded = distributed.load(
        folder / "saved", {"step": torch.tensor(0), "in": {"A": (old := shard(sparsa.eye(2))), "n": 0}}
    )
    assert loaded.pop("step") == 7 and loaded.pop("in") == {"A": old, "n": 3}
    assert torch.equal(dense(old.local), torch.eye(5)[own_rows(5)])
    in_place = {name: S.with_values(torch.zeros_like(S.values)) for name, S in _state().items()}
    dcp.load(in_place, checkpoint_id=folder / "plain")
    for state in (loaded, in_place):
        assert list(state) == list(_state())
        for S, A in zip(state.values(), graphs()):
            assert torch.equal(dense(S.local), dense(A[own_rows(len(A))]))
            x = torch.ones(A.shape[1], dtype=torch.float64)
            torch.testing.assert_close((S @ shard(x)).full_tensor(), dense(A) @ x)


def loads_onto_the_groups_device(folder):
    for config, device in (("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")):
        with (
            mock.patch.object(dist, "get_backend_config", return_value=config),
            mock.patch.object(distributed.checkpoint, "mesh_of", side_effect=InterruptedError) as mesh_of,
            pytest.raises(InterruptedError),
        ):
            distributed.load(folder / "saved")
        assert mesh_of.call_args.args[1] == device


def values_are_never_stale(folder):
    A, x = next(graphs()), torch.randn(30, 4, dtype=torch.float64)
    S, X, Y = shard(A), shard(x), shard(y := torch.randn(41, 4, dtype=torch.float64))
    for factor in (1, 3):
        S.values.data.mul_(factor)
        torch.testing.assert_close((S @ X).full_tensor(), factor * dense(A) @ x)
        torch.testing.assert_close((S.T @ Y).full_tensor(), factor * dense(A).T @ y)


def die_while_saving(folder):
    state = {"A0": shard(sparsa.eye(9))}
    if dist.get_rank() == 1:
        mock.patch.object(dcp.FileSystemWriter, "write_data", lambda *_: os.kill(os.getpid(), signal.SIGKILL)).start()
    with pytest.raises((RuntimeError, dcp.CheckpointException)):
        distributed.save(folder / "saved", state)
    with pytest.raises(RuntimeError):
        state["A0"] @ shard(torch.ones(9))
    dist.destroy_process_group()
    sys.exit()


if __name__ == "__main__":
    checks, rank, ranks, folder = sys.argv[1:]
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store-{checks[:20]}-{ranks}", timeout, int(ranks), int(rank))
    for check in checks.split(","):
        globals()[check](Path(folder))
    dist.barrier()
    dist.destroy_process_group()
