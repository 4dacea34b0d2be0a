"""From LLVM IR to machine code, and from machine code to an address that can be called."""

from typing import NamedTuple

from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sparsa.kernels.cpu.processor import target_machine
from sparsa.kernels.forks import fork_waits_for

fork_waits_for(global_compiler_lock)
fork_waits_for(binding.ffi.lib._lock)


class Function(NamedTuple):
    """A C function, whose code lives as long as this record."""

    address: int
    engine: binding.ExecutionEngine


@global_compiler_lock
def object_code(module: binding.ModuleRef, machine: binding.TargetMachine | None = None) -> bytes:
    """Optimise `module` in place, and translate it for `machine`: by default, this processor."""
    machine = machine or target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


@global_compiler_lock
def load(code: bytes, symbol: str) -> Function:
    """The function `symbol` of some object code."""
    cpu_target.target_context  # noqa: B018 - making it tells LLVM where the C library's mathematics is
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Function(engine.get_function_address(symbol), engine)
