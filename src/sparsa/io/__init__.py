"""Reading and writing files, by suffix."""

import gzip
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

from sparsa.entries import check_sparse
from sparsa.io import frostt, matrix_market, npz
from sparsa.tensor import SparseTensor

_TEXT_FORMATS = {".mtx": matrix_market, ".mm": matrix_market, ".tns": frostt}


def _format_of(path: Path) -> tuple[Any, Any, dict[str, str]]:
    """The module for a file, the function that opens it, and the suffix of the mode."""
    name = path.name.lower()
    if name.endswith(".npz"):
        return npz, open, {}
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in _TEXT_FORMATS:
        raise ValueError(f"cannot tell the format of {path}: the name must end in .mtx, .tns, either with .gz, or .npz")
    return _TEXT_FORMATS[suffix], gzip.open if name.endswith(".gz") else open, {"errors": "replace"}


def read(path: str | os.PathLike) -> SparseTensor:
    """Read Matrix Market (`.mtx`) or FROSTT (`.tns`), gzipped or not, or SciPy's `.npz`.

    Entries keep the file's order. Text gives float64, int64 or complex128, unless `write` recorded another type.
    """
    module, opener, text = _format_of(Path(path))
    try:
        with opener(path, "rt", encoding="utf-8-sig", **text) if text else opener(path, "rb") as file:
            return module.read(file)
    except (ValueError, IndexError, TypeError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from None


def write(path: str | os.PathLike, A: SparseTensor) -> None:
    """Write `A` so that `read` gives it back exactly. The file is replaced only once it is complete."""
    check_sparse(A)
    module, opener, text = _format_of(Path(path))
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with opener(partial, "wt", encoding="utf-8", newline="\n") if text else opener(partial, "wb") as file:
            module.write(file, A.detach().cpu())
        with open(partial, "ab") as file:
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
