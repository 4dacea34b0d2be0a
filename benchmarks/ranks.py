"""A product sharded over two processes of one thread each, against the whole of it on one thread."""

import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import sparsa
from benchmarks import inputs
from benchmarks.harness import Contest, row

RANKS, WIDTH = 2, 64


def _operands(side: int) -> tuple[sparsa.SparseTensor, torch.Tensor]:
    x = torch.randn(side**3, WIDTH, generator=torch.Generator().manual_seed(0))
    return inputs.ours(inputs.mesh(side), "cpu"), x


def _serve(rank: int, store: str, side: int, pipes: list[Connection]) -> None:
    """Multiply on each order, and answer with the rank's rows if the order is "send"."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    S, X = map(sparsa.distributed.shard, _operands(side))
    while order := pipes[rank].recv():
        rows = (S @ X).to_local()
        pipes[rank].send(rows.numpy() if order == "send" else None)
        del rows
    dist.barrier()
    dist.destroy_process_group()


@row("Two ranks against one", 1.6, covers="distributed", headline=True)
def two_ranks(device: str) -> Iterator[Contest]:
    if device != "cpu":
        return
    side = round(min(90, (inputs.LARGEST / 7) ** (1 / 3)))
    near, far = zip(*(torch.multiprocessing.Pipe() for _ in range(RANKS)))

    def command(order: str) -> list:
        for pipe in near:
            pipe.send(order)
        return [pipe.recv() for pipe in near if order]

    with tempfile.TemporaryDirectory() as folder:
        workers = torch.multiprocessing.spawn(_serve, (f"{folder}/store", side, far), RANKS, join=False, daemon=True)
        for pipe in far:
            pipe.close()  # so that a rank's death is an error here, not a wait
        A, x = _operands(side)
        yield Contest(
            f"a mesh of {side}³ × {WIDTH}",
            lambda: command("multiply"),
            {"unsharded": lambda: A @ x},
            comparable={"ours": lambda _: torch.cat([torch.from_numpy(rows) for rows in command("send")])},
            peer_threads=1,
        )
        command("")
        while not workers.join():
            pass
