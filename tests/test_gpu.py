"""The GPU path with no GPU: exact compiles for real cards, and runs on the stand-in device."""

import importlib.util
import re
from pathlib import Path

import pytest

import sparsa
from gpu_check.compiles import CARDS, compile_for

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


def test_the_largest_kernel_fits_the_smallest_card():
    found = compile_for(75, "block attention of 128, float16")
    assert {needs.kernel for needs in found} == {"block_attention.forward", "block_attention.backward"}
    assert all(0 < needs.shared <= CARDS[75] * 1024 for needs in found)


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_and_fits(card):
    found, sources = compile_for(card), (Path(sparsa.__file__).parent / "kernels" / "gpu").glob("*.py")
    kernels = {
        f"{path.stem}.{name}" for path in sources for name in re.findall(r"@kernel\ndef _(\w+)", path.read_text())
    }
    assert kernels <= {needs.kernel for needs in found}
    for needs in found:
        assert needs.shared <= CARDS[card] * 1024 and not needs.has_atomics, needs
        if card >= 80 and needs.kernel.startswith("block") and re.search("float16|TF32", needs.case):
            assert needs.uses_tensor_cores, needs
