"""MKL picks its generic kernels on a processor that is not Intel's. This has it choose by instruction set alone."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

# torch's own MKL calls the first two. MKL 2026 calls the last two, and then the function that they return.
SOURCE = """
static int yes(void) { return 1; }
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
void *mkl_serv_get_cpu_true(void) { return yes; }
void *mkl_serv_get_cpu(void) { return yes; }
"""


def lift_vendor_check() -> bool:
    """Whether there was a compiler to do it with. Call it before torch is imported."""
    if not shutil.which("cc"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "any_vendor.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=SOURCE, text=True, check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    return True
