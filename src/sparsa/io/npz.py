"""SciPy's `.npz` format. Its arrays go through sparsa's own validation."""

import io
import math
import zipfile
from typing import BinaryIO

import numpy as np

from sparsa.create import from_coo, from_csc, from_csr
from sparsa.create.foreign import copied_values
from sparsa.io import note
from sparsa.tensor import SparseTensor


class _Arrays:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.names = archive, [name.removesuffix(".npy") for name in archive.namelist()]

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ValueError(f"not a file from scipy.sparse.save_npz: it has no {name!r} array, only {self.names}")
        with self.archive.open(name + ".npy") as member:
            is_short = np.lib.format.read_magic(member) == (1, 0)
            shape, _, dtype = (
                np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
            )(member)
            if math.prod(shape) * dtype.itemsize > self.archive.getinfo(name + ".npy").file_size:
                raise ValueError(f"the header of {name!r} promises shape {shape}, which is more than the file holds")
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)


def _from_diagonals(data: np.ndarray, offsets: np.ndarray, shape: list[int]) -> SparseTensor:
    which, cols = data.nonzero()
    rows = cols - offsets.astype(np.int64)[which]
    inside = (rows >= 0) & (rows < shape[0]) & (cols < shape[1])
    return from_coo(np.stack([rows[inside], cols[inside]]), copied_values(data[which, cols][inside]), shape)


def read(file: BinaryIO) -> SparseTensor:
    """CSR, CSC, BSR, COO and DIA."""
    with zipfile.ZipFile(file if file.seekable() else io.BytesIO(file.read())) as archive:
        arrays = _Arrays(archive)
        layout, shape, data = arrays["format"].astype(str).item(), arrays["shape"].tolist(), arrays["data"]
        if layout == "coo":
            A = from_coo(
                arrays["coords"] if "coords" in arrays.names else [arrays["row"], arrays["col"]],
                copied_values(data),
                shape,
            )
        elif layout == "dia":
            A = _from_diagonals(data, arrays["offsets"], shape)
        elif layout in ("csr", "csc", "bsr"):
            indptr = arrays["indptr"]
            used = slice(indptr[-1])  # SciPy allows spare room after the entries
            parts = indptr, arrays["indices"][used], copied_values(data[used]), [1] * (2 - len(shape)) + shape
            A = (from_csc if layout == "csc" else from_csr)(*parts, blocksize=data.shape[1:] or None).reshape(shape)
        else:
            raise ValueError(f"unknown sparse format {layout!r}")
        return note.restored(A, note.parse([arrays["note"].item()] if "note" in arrays.names else []))


def write(file: BinaryIO, A: SparseTensor) -> None:
    """COO, which keeps the order of the entries and any number of dimensions."""
    A, comment = note.flattened(A)
    coords = A.pattern.columns().numpy()
    indices = dict(zip(("row", "col"), coords)) if A.ndim == 2 else {"coords": coords}
    fields = {"format": b"coo", "shape": np.array(A.shape, np.int64), "_is_array": True, "note": comment}
    np.savez_compressed(file, data=A.values.numpy(force=True), **indices, **fields)  # type: ignore[arg-type]
