"""What a file format has no place for, kept in a note that other readers skip."""

import json
from typing import NamedTuple

import torch

from sparsa.tensor import SparseTensor
from sparsa.versions import FORMAT_VERSION, saved_fields

_MARK = "sparsa "


class Note(NamedTuple):
    """The tensor as it was before `flattened`."""

    shape: list[int]
    dtype: torch.dtype
    dense_dim: int
    blocksize: list[int] | None
    entries: int  # how many were written, or 0 if the note does not say


def flattened(A: SparseTensor) -> tuple[SparseTensor, str]:
    """`A` as single entries of a type that every format holds, and the note that restores it."""
    flat = A.with_blocksize(None).with_dense_dim(0)
    note = {
        "version": FORMAT_VERSION,
        "shape": A.shape,
        "dtype": str(A.dtype).removeprefix("torch."),
        "dense_dim": A.dense_dim,
        "blocksize": A.blocksize,
        "entries": flat.nnz,
    }
    return flat.float() if A.dtype in (torch.float16, torch.bfloat16) else flat, _MARK + json.dumps(note)


def is_note(comment: str) -> bool:
    """Whether `write` made this comment."""
    return comment.startswith(_MARK + "{")


def parse(comments: list[str]) -> Note | None:
    """The note among a file's comments."""
    for comment in filter(is_note, comments):
        try:
            fields = json.loads(comment.removeprefix(_MARK))
        except ValueError as error:
            raise ValueError(f"the sparsa note is damaged ({error}): delete it to read the entries alone") from None
        shape, name, dense_dim, blocksize = saved_fields(fields, "shape", "dtype", "dense_dim", "blocksize")
        if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
            raise ValueError(f"the sparsa note names an unknown dtype {name!r}")
        return Note(shape, dtype, dense_dim, blocksize, fields.get("entries", 0))
    return None


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or bool((a == b).logical_or_(b.isnan()).all())


def restored(A: SparseTensor, note: Note | None) -> SparseTensor:
    """The inverse of `flattened`. Values that were edited since, and no longer fit the noted type, keep the file's."""
    if note is None:
        return A
    values = A.values.to(note.dtype)
    if values is A.values or _is_same(values.to(A.dtype), A.values):
        A = A.with_values(values)
    return A.with_dense_dim(note.dense_dim).with_blocksize(note.blocksize)
