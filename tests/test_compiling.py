"""The kernel cache, and code for other processors."""

import errno
import os
import platform
import shutil
from pathlib import Path

import pytest
import torch
from support import run_python

import sparsa
from sparsa.kernels.cpu import compiling, disk_cache, lowering
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.runtime import Kernel, words

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")


@helper
def _scaled(number, factor=2):
    return number * factor


def _double(task, numbers):
    numbers[task] = _scaled(numbers[task]) + _scaled(task, factor=0)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs a kernel as a new process would, with its cache in `tmp_path`, and tells whether it had to compile."""
    lower, calls = lowering.kernel_module, []
    monkeypatch.setattr(_double, "__module__", "sparsa.kernels.cpu.runtime")
    monkeypatch.setattr(disk_cache, "_folder", lambda: tmp_path)
    monkeypatch.setattr(lowering, "kernel_module", lambda run: (calls.append(run), lower(run))[1])

    def run():
        calls.clear()
        Kernel(_double)(2, numbers := words([3, 4]))
        assert list(numbers) == [6, 8]
        return bool(calls)

    return run


def test_a_damaged_file_is_compiled_again_and_mended(compiles, tmp_path):
    assert compiles() and not compiles()
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:20], whole[:-1], whole[:99] + bytes([whole[99] ^ 1]) + whole[100:], bytes(len(whole))):
        path.write_bytes(damaged)
        assert compiles() and not compiles()


def test_a_full_disk_leaves_no_file(compiles, tmp_path, monkeypatch):
    def fill_up(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert compiles() and not list(tmp_path.iterdir())


def test_old_versions_are_removed_and_other_processors_stay(compiles, tmp_path, monkeypatch):
    old = ["sparsa.kernels.cpu.spmm-0-0.kernel", "sparsa.kernels.cpu.gone-0-0.kernel", "runtime._spmm_0-1.py311.nbi"]
    for name in (*old, "spmm.cpython-311.pyc"):
        (tmp_path / name).touch()
    assert compiles()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(compiling, "_TOOLS", "another processor")
        disk_cache._remove_old_versions.cache_clear()
        assert compiles()
    assert not compiles()
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".kernel", ".kernel", ".pyc"]


def test_a_version_covers_what_a_module_imports_and_no_more(monkeypatch):
    def versions(edited):
        monkeypatch.setattr(disk_cache, "_source", lambda name: source(name) + b"\n" * name.endswith(edited))
        return [disk_cache.version.__wrapped__(f"sparsa.kernels.cpu.{name}") for name in ("spmm", "sorting")]

    source = disk_cache._source
    before = versions("nothing")
    for edited, changes in ((".spmm", [True, False]), (".pointers", [True, True]), (".native", [True, True])):
        assert [new != old for new, old in zip(versions(edited), before)] == changes


@pytest.mark.full
def test_runs_with_no_compiler_and_no_writable_folder(tmp_path):
    shutil.copytree(Path(sparsa.__file__).parent, tmp_path / "sparsa", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "sparsa/kernels/cpu/__pycache__").touch()  # a file in the folder's place stops root too
    nowhere = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": None, "PATH": ""}
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    code = "import torch, sparsa; print((sparsa.eye(3) @ torch.ones(3, 2)).sum().item())"
    assert run_python(code, PYTHONPATH=path, **nowhere) == "6.0"


@on_x86
def test_float16_converts_exactly_on_plain_x86():
    code = """
        import torch
        from sparsa.kernels.cpu.runtime import Kernel

        @Kernel
        def copy(index, source, out):
            out[index] = source[index]

        def same(source, dtype):
            copy(len(source), source, out := torch.empty(len(source), dtype=dtype))
            expected, is_number = source.to(dtype), ~source.isnan()
            assert torch.equal(out.isnan(), ~is_number) and torch.equal(out[is_number], expected[is_number])
            assert torch.equal(out[is_number].signbit(), expected[is_number].signbit())

        halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
        same(halves, torch.float32)
        ties = torch.cat([(halves[1:].float() + halves[:-1].float()) / 2, torch.tensor([65520.0, -65520.0])])
        anything = torch.randint(-(2**31), 2**31, (10**5,)).int().view(torch.float32)
        near_ties = ties.nextafter(0 * ties), ties.nextafter(2 * ties)
        same(torch.cat([halves.float(), ties, *near_ties, anything]), torch.half)
    """
    run_python(code, NUMBA_CPU_NAME="generic")


_EVERY_FAMILY = """
    import torch, sparsa
    from sparsa.kernels.cpu.processor import REGISTER_BYTES

    def agrees(ours, dense, *operands):
        results = []
        for function, dtype in ((ours, None), (dense, torch.float64)):
            inputs = [x.detach().to(dtype).requires_grad_() for x in operands]
            out = function(*inputs)
            results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
        for got, expected in zip(*results):
            slack = 16 * torch.finfo(got.dtype).eps
            torch.testing.assert_close(got.double(), expected, rtol=slack, atol=slack * expected.abs().max().item())

    torch.manual_seed(0)
    mask = (torch.rand(32, 32) < 0.3) | torch.eye(32).bool()
    D, x, heads = torch.randn(32, 32) * mask, torch.randn(32, 37), torch.randn(32, 2, 8)
    A = sparsa.from_dense(D)
    for S in (A, A.half(), A.with_blocksize(16).bfloat16()):
        agrees(lambda x: S @ x, lambda x: S.to_dense().double() @ x, x.to(S.dtype))
    for dtype, tokens in ((torch.float32, 1), (torch.float32, 3), (torch.float32, 37), (torch.bfloat16, 37)):
        agrees(
            lambda v, x, b: torch.nn.functional.linear(x, A.with_values(v), b),
            lambda v, x, b: x @ torch.zeros(32, 32).double().masked_scatter(mask, v).T + b,
            *(operand.to(dtype) for operand in (A.values, x.T[:tokens], x[:, 0])),
        )
    agrees(lambda x: sparsa.sddmm(A.pattern, x, x.T).values, lambda x: (x @ x.T)[mask], x)

    def attention(h):
        scores = torch.einsum("ihd,jhd->hij", h, h).masked_fill(~mask, -torch.inf) / 8**0.5
        return torch.einsum("hij,jhd->ihd", scores.softmax(2), h)

    agrees(lambda h: sparsa.attention(A.pattern, h, h, h), attention, heads)
    torch.testing.assert_close((A @ A + A.T)[3:, 5:].to_dense(), (D @ D + D.T)[3:, 5:])
    torch.testing.assert_close(A.amax(1), D.amax(1))
    print(REGISTER_BYTES)
"""


@on_x86
@pytest.mark.full
@pytest.mark.parametrize(("name", "features", "width"), [("generic", "", 16), ("haswell", "+avx,+avx2,+fma,+f16c", 32)])
def test_on_lesser_x86_processors(name, features, width):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    assert run_python(_EVERY_FAMILY, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == str(width)


@pytest.mark.full
def test_kernels_compile_for_neon(tmp_path):
    """Each kernel is translated for ARM as well as run here, with ARM's registers and its float16."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("runs ARM's float16 on x86's F16C")
    before = """
    import re, sys
    from llvmlite import binding
    from sparsa.kernels.cpu import native
    for name, module in sys.modules.items():
        if name.startswith("sparsa.") and "REGISTER_BYTES" in vars(module):
            module.REGISTER_BYTES = 16
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    arm = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon", opt=3)
    translate, assembly = native.object_code, []

    def translate_for_both(module):
        assert translate(copy := module.clone(), arm)[18] == 183  # the ELF header's number for ARM
        assembly.append(arm.emit_assembly(copy))
        return translate(module)

    native.object_code = translate_for_both
    """
    after = r"""
    assembly = "".join(assembly)
    assert re.search(r"fmla\s+v\d+\.4s", assembly) and "fcvtl" in assembly
    assert set(re.findall(r"\bbl\s+(\S+)", assembly)) <= {"memcpy", "memmove", "memset", "logf", "expf"}
    """
    assert run_python(before + _EVERY_FAMILY + after, NUMBA_CACHE_DIR=str(tmp_path)) == "16"
