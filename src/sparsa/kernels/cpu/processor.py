"""The processor that kernels are compiled for: this one, unless `NUMBA_CPU_NAME` or `NUMBA_CPU_FEATURES` says else."""

from llvmlite import binding
from numba.core import codegen, config

codegen.initialize_llvm()

TRIPLE: str = binding.get_process_triple()
NAME: str = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

_has = FEATURES.split(",").__contains__
REGISTER_BYTES = 64 if _has("+avx512f") else 32 if _has("+avx") or _has("+avx2") else 16
SUM_REGISTERS = 16 if REGISTER_BYTES == 64 else 8  # half of the registers; operands take the rest
LINE_BYTES = 64  # in a cache line
# Elsewhere LLVM converts float16 by calling a C compiler's library, which a process need not have.
CONVERTS_FLOAT16 = _has("+f16c") or TRIPLE.startswith(("aarch64", "arm64"))


def target_machine() -> binding.TargetMachine:
    """A new LLVM description of the processor, with the settings of Numba's own."""
    return binding.Target.from_triple(TRIPLE).create_target_machine(
        cpu=NAME, features=FEATURES, opt=3, reloc="static" if TRIPLE.startswith("x86") else "default", jit=True
    )
