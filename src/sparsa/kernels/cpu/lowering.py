"""From Python to LLVM IR, by Numba.

Left to itself, Numba optimises and translates each function as it meets it, and again inside each caller. Here its
functions stay plain IR, so that LLVM works once, on the whole kernel. That saves a third of the time.
"""

import functools
from collections.abc import Callable

from llvmlite import binding, ir
from numba import types
from numba.core import codegen, compiler, typing, utils
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global

ENTRY = "kernel"


class _PlainLibrary(codegen.JITCodeLibrary):
    """Links its functions with those that they call, and does no more."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _lower(function: Callable, arguments: tuple[types.Type, ...]) -> compiler.CompileResult:
    flags, context = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"
    library = _PlainLibrary(context.codegen(), function.__name__)
    return compiler.compile_extra(cpu_target.typing_context, context, function, arguments, None, flags, {}, library)


def inline(function: Callable) -> None:
    """Let kernels call `function`, which is typed anew for each set of arguments and always inlined."""
    lowered = functools.cache(functools.partial(_lower, function))

    class Call(AbstractTemplate):
        key = function

        def generic(self, args: tuple, kwargs: dict) -> Signature:
            parameters = utils.pysignature(function)
            arguments = typing.fold_arguments(
                parameters, args, kwargs, lambda _, __, given: given, lambda _, __, value: types.Omitted(value), None
            )
            return lowered(arguments).signature.replace(pysig=parameters)

    infer_global(function, types.Function(Call))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        callee = lowered(signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, args)


@global_compiler_lock
def kernel_module(run: Callable) -> binding.ModuleRef:
    """A module whose one public function, `ENTRY`, is `run` as the C function `void(int64_t *words)`."""
    context, words = cpu_target.target_context, types.CPointer(types.int64)
    body = _lower(run, (words,))
    outer = context.create_module(ENTRY)
    entry = ir.Function(outer, ir.FunctionType(ir.VoidType(), [context.get_value_type(words)]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    context.call_internal_no_propagate(builder, body.fndesc, body.signature, entry.args)  # kernels raise nothing
    builder.ret_void()
    module = binding.parse_assembly(str(outer))
    module.link_in(body.library._get_module_for_linking())
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = "internal"  # so that what has been inlined is dropped
    return module
