"""Keeps torch's C++ from reading a sparse tensor as a list of its cells."""

import ctypes

_SEQUENCE_ITEM = 44  # `Py_sq_item`, in CPython's stable ABI
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))


def index_as_mapping(kind: type) -> None:
    """Leave `kind` its `len`, `[]` and iteration, but make C code not take it for a sequence, as it takes no tensor.

    Python marks every class with `__getitem__` as one, and has no way to opt out. Torch unpacks a sequence before it
    looks for `__torch_function__`, so `x[A]` would mean `x[A[0], A[1], ...]`.
    """
    slots = (ctypes.c_size_t * (type.__basicsize__ // ctypes.sizeof(ctypes.c_size_t))).from_address(id(kind))
    slots[list(slots).index(_get_slot(kind, _SEQUENCE_ITEM))] = 0
