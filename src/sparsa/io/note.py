"""What a file format has no place for, kept in a note that other readers skip."""

import json
from typing import Any

import torch

from sparsa.tensor import SparseTensor
from sparsa.versions import FORMAT_VERSION, saved_fields

MARK = "sparsa "


def flattened(A: SparseTensor) -> tuple[SparseTensor, str]:
    """`A` as single entries of a type that every format holds, and the note that restores it."""
    dtype = str(A.dtype).removeprefix("torch.")
    note = {
        "version": FORMAT_VERSION,
        "shape": A.shape,
        "dtype": dtype,
        "dense_dim": A.dense_dim,
        "blocksize": A.blocksize,
    }
    A = A.with_blocksize(None).with_dense_dim(0)
    return A.float() if A.dtype in (torch.float16, torch.bfloat16) else A, MARK + json.dumps(note)


def parse(comments: list[str]) -> dict[str, Any] | None:
    """The note among a file's comments."""
    for comment in comments:
        if comment.startswith(MARK + "{"):
            names = "shape", "dtype", "dense_dim", "blocksize"
            note = dict(zip(names, saved_fields(json.loads(comment.removeprefix(MARK)), *names)))
            if not isinstance(getattr(torch, note["dtype"], None), torch.dtype):
                raise ValueError(f"the sparsa note names an unknown dtype {note['dtype']!r}")
            return note | {"dtype": getattr(torch, note["dtype"])}
    return None


def restored(A: SparseTensor, note: dict[str, Any] | None) -> SparseTensor:
    """The inverse of `flattened`. Values that were edited since, and no longer fit the noted type, keep the file's."""
    if note is None:
        return A
    values = A.values.to(note["dtype"])
    if (values.to(A.dtype) == A.values).logical_or(A.values.isnan()).all():
        A = A.with_values(values)
    return A.with_dense_dim(note["dense_dim"]).with_blocksize(note["blocksize"])
