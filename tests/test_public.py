"""The public names, their documentation and their benchmarks."""

import re
from pathlib import Path

import pytest

import sparsa

ROOT = Path(__file__).parent.parent
METHODS = [name for name in dir(sparsa.SparseTensor) if not name.startswith("_")]


def test_public_names():
    expected = """Pattern ResultTooLargeError SparseEfficiencyError SparseEfficiencyWarning SparseTensor attention
        bilinear_diag block_diag bsddmm bspmm bspspmm cat clear_cache count_stored diag distributed dot_general einsum
        extract eye from_coo from_csc from_csr from_dense from_jax from_scipy from_torch kron matmul matmul_diag nn
        outer_sum pool propagate random read sddmm set_cache_budget spmm spspmm spy stack testing unbind vmap write"""
    assert sparsa.__all__ == expected.split()
    assert all(getattr(sparsa, name).__doc__ for name in sparsa.__all__)


def test_each_public_name_has_a_benchmark_or_a_reason():
    from benchmarks.sweep import UNTIMED
    from benchmarks.table import ROWS

    accounted = {name for row in ROWS for name in row.covers} | set(" ".join(UNTIMED.values()).split())
    assert {*sparsa.__all__, *METHODS} - accounted == set()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_code_samples_run(page, tmp_path, monkeypatch):
    """The samples of a page share their names, and a comment of the form `# => value` is checked."""
    import torch.distributed as dist

    monkeypatch.chdir(tmp_path)
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
    try:
        exec(re.sub(r"^(\S.*?)  # => (.*)$", r"assert (\1) == \2, \1", code, flags=re.M), {})
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
