"""The patch by which Dynamo traces the operators of a class that is not a tensor."""

import functools
import operator
from typing import Any

_OPERATORS = {
    function: name
    for name in ("matmul", "add", "sub", "mul", "truediv", "pow")
    for function in (getattr(operator, name), getattr(operator, "i" + name))
}


def trace_operators_as_methods(cls: type) -> None:
    """Make Dynamo trace `a @ b` and its like through the methods of `cls`, as Python does.

    Left alone, it swaps the operands of a class that has `__torch_function__`, so that `A @ x` computes `x @ A`.
    """
    from torch._dynamo.variables import BuiltinVariable, TensorVariable, UserDefinedObjectVariable

    call_function = BuiltinVariable.call_function

    def is_ours(variable: Any) -> bool:
        if variable.is_realized():
            return isinstance(variable, UserDefinedObjectVariable) and isinstance(variable.value, cls)
        return issubclass(variable.peek_type(), cls)

    @functools.wraps(call_function)
    def call_method_first(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        name = _OPERATORS.get(self.fn)
        if name is not None and len(args) == 2:
            if is_ours(args[0]):
                return args[0].call_method(tx, f"__{name}__", [args[1]], {})
            if (
                is_ours(args[1])
                and self.fn in (operator.iadd, operator.isub)
                and isinstance(args[0].realize(), TensorVariable)
            ):
                return args[0].call_method(tx, f"{name}_", [args[1].call_method(tx, "to_dense", [], {})], {})
            if is_ours(args[1]):
                return args[1].call_method(tx, f"__r{name}__", [args[0]], {})
        return call_function(self, tx, args, kwargs)

    BuiltinVariable.call_function = call_method_first  # type: ignore[method-assign]
