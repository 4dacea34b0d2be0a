"""Real processes on loopback. What each of them checks is in `ranks.py`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import run_python, skewed

import sparsa


def launch(checks, ranks, folder):
    command, environment = (
        [sys.executable, Path(__file__).with_name("ranks.py"), checks],
        os.environ | {"OMP_NUM_THREADS": "1"},
    )
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks), folder], env=environment, stderr=subprocess.PIPE, text=True)
        for rank in range(ranks)
    ]
    try:
        errors = [process.communicate(timeout=400)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], "\n".join(error[-2500:] for error in errors)


COMMON = "products,solves,values_are_never_stale,own_rows_of_any_count,bytes_received,disagreement"


def test_two_ranks_agree_with_one_process(tmp_path):
    codes, errors = launch(f"{COMMON},save,load,loads_onto_the_groups_device", 2, tmp_path)
    assert codes == [0, 0], errors


@pytest.mark.full
def test_one_to_four_ranks_agree_with_one_process_and_share_checkpoints(tmp_path):
    for ranks, rest in ((3, "save,load"), (1, "load"), (2, "load,save"), (4, "load")):
        codes, errors = launch(f"{COMMON},operands,{rest}", ranks, tmp_path)
        assert codes == [0] * ranks, errors
    assert len(list((tmp_path / "saved").iterdir())) == 2  # the pointer and one checkpoint


@pytest.mark.full
def test_a_killed_rank_fails_the_others_and_spares_the_last_checkpoint(tmp_path):
    codes, errors = launch("save,die_while_saving", 2, tmp_path)
    assert codes == [0, -signal.SIGKILL], errors
    codes, errors = launch("load", 1, tmp_path)
    assert codes == [0], errors


@pytest.mark.parametrize("ranks", [1, 3, 4, 7])
def test_balanced_order_evens_out_a_skewed_graph(ranks):
    rows = (1000 * torch.rand(50_000) ** 2).long()
    order = sparsa.distributed.balanced_order(sparsa.from_coo([rows, rows], shape=(1000, 1000)), ranks)
    assert order.sort().values.tolist() == list(range(1000))
    loads = [int(part.sum()) for part in torch.bincount(rows, minlength=1000)[order].chunk(ranks)]
    assert max(loads) < 1.15 * 50_000 / ranks


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="lists threads in /proc")
def test_gloos_threads_end_before_python_shuts_down(tmp_path):
    code = """
        import atexit, pathlib, sys
        def has_gloo_threads():
            print(any("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
        atexit.register(has_gloo_threads)  # the first to be registered runs last

        import torch, torch.distributed as dist, sparsa
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", world_size=1, rank=0)
        A, X = sparsa.distributed.shard(sparsa.eye(4)), sparsa.distributed.shard(torch.ones(4, 2)).requires_grad_()
        (loss := (A @ X).relu().full_tensor().sum()).backward(retain_graph=True)
        has_gloo_threads()
        dist.destroy_process_group()
    """
    assert run_python(code, tmp_path).split() == ["True", "False"]


def test_sharding_needs_a_process_group():
    with pytest.raises(ValueError, match="torchrun"):
        sparsa.distributed.shard(skewed())
