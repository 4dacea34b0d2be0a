"""The public names, their documentation and their benchmarks."""

import doctest
import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparsa

ROOT = Path(__file__).parent.parent
METHODS = [name for name in dir(sparsa.SparseTensor) if not name.startswith("_")]
PACKAGES = sparsa.graph, sparsa.linalg, sparsa.matching


def test_public_names():
    expected = """Pattern ResultTooLargeError SparseEfficiencyError SparseEfficiencyWarning SparseTensor attention
        bilinear_diag block_diag bmat bsddmm bspmm bspspmm cat clear_cache count_stored diag diags
        distributed dot_general einsum
        extract eye from_coo from_csc from_csr from_dense from_jax from_scipy from_torch kron kronsum
        matmul matmul_diag nn
        outer_sum pool propagate random read sddmm set_cache_budget spmm spspmm spy stack testing unbind vmap write"""
    assert sparsa.__all__ == expected.split()
    assert all(getattr(sparsa, name).__doc__ for name in sparsa.__all__)


def test_each_public_name_has_a_benchmark_or_a_reason():
    from benchmarks.sweep import UNTIMED
    from benchmarks.table import ROWS

    accounted = {name.removeprefix("linalg.") for row in ROWS for name in row.covers}
    accounted |= {*" ".join(UNTIMED.values()).split(), "Factorization"}
    assert {*sparsa.__all__, *METHODS, *(name for each in PACKAGES for name in each.__all__)} - accounted == set()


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


@pytest.mark.parametrize(
    ("package", "extra", "use"),
    [
        ("torch_geometric", "pyg", lambda: runpy.run_path(str(Path(sparsa.__file__).parent / "pyg" / "__init__.py"))),
        ("matplotlib", "plot", lambda: sparsa.spy(sparsa.eye(2))),
        ("jax", "jax", lambda: sparsa.eye(2).to_jax()),
    ],
)
def test_an_absent_package_names_its_extra(package, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=re.escape(f"sparsa[{extra}]")):
        use()


def _public():
    import sparsa.pyg

    for module in (sparsa, *PACKAGES, sparsa.nn, sparsa.pyg, sparsa.testing):
        names = getattr(module, "__all__", ["assert_close"])
        yield from (getattr(module, name) for name in names if callable(getattr(module, name)))
    yield from (member for name in (*METHODS, "__getitem__") if callable(member := getattr(sparsa.SparseTensor, name)))


def _parameters(thing):
    is_only_returned = thing in (sparsa.pyg.Report, sparsa.linalg.Factorization)
    return () if is_only_returned else inspect.signature(thing).parameters


def test_each_docstring_names_its_arguments_and_has_an_example_that_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, lacking = doctest.DocTestRunner(), []
    for thing in _public():
        if inspect.isclass(thing) and issubclass(thing, Exception):
            continue
        text, names = inspect.getdoc(thing), {"torch": torch, "sparsa": sparsa}
        parameters = set(_parameters(thing)) - {"A", "self", "args", "kwargs"}
        result = runner.run(doctest.DocTestParser().get_doctest(text, names, thing.__name__, None, None))
        if (parameters and not result.attempted) or not all(re.search(rf"\b{name}\b", text) for name in parameters):
            lacking.append(thing.__name__)
    assert not lacking and not runner.failures


@pytest.mark.full
def test_a_type_checker_knows_the_results(tmp_path):
    sparse = ["A.T", "A + A", "A * 2", "2 * A", "A.relu()", "A @ A", "A.sum(0, sparse=True)", "A.softmax(1)", "-A"]
    sparse += ["A > 0", "A.float()", "A.coalesce()", "sparsa.sddmm(A, x, x)", "sparsa.matmul(A, x, sparse=True)"]
    dense = ["A @ x", "A.to_dense()", "A.sum()", "A + x", "A.reduce('max', 1)", "sparsa.spmm(A, x)"]
    lines = [
        "import sparsa, torch",
        "A, x = sparsa.eye(2), torch.ones(2)",
        *(f"reveal_type({e})" for e in sparse + dense),
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports", "silent", tmp_path / "user.py"]
    report = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"MYPYPATH": "src"}
    ).stdout
    revealed = re.findall(r'Revealed type is "(?:[\w.]*\.)?(.*)"', report)
    assert revealed == ["SparseTensor"] * len(sparse) + ["Tensor"] * len(dense) and "error" not in report, report
