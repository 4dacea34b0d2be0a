"""Reading and writing files, by path or as open streams."""

import contextlib
import gzip
import os
import zipfile
import zlib

from sparsa.entries import check_sparse
from sparsa.io import frostt, matrix_market, npz, streams
from sparsa.io.streams import File
from sparsa.tensor import SparseTensor

_TEXT_FORMATS = {"mtx": matrix_market, "mm": matrix_market, "tns": frostt}


def _format_of(file: File, format: str | None) -> tuple[str, bool]:
    """The suffix of the format, and whether gzip is still to be applied."""
    name = streams.name_of(file)
    spelled = f".{format}".lower() if format is not None else (name or "").lower()
    suffix, is_gzipped = spelled.removesuffix(".gz").rpartition(".")[2], spelled.endswith(".gz")
    if suffix in _TEXT_FORMATS or (suffix == "npz" and not is_gzipped):
        return suffix, is_gzipped and not streams.is_gzip(file)
    known = "'mtx', 'tns', 'mtx.gz', 'tns.gz' or 'npz'"
    if format is not None:
        raise ValueError(f"unknown format {format!r}: expected {known}")
    raise ValueError(
        f"cannot tell the format of {name or 'a file with no name'}: a name must end in {known}, or pass format=. "
        "For torch's own files, use torch.save and torch.load"
    )


def read(path: File, *, format: str | None = None) -> SparseTensor:
    """Read Matrix Market or FROSTT, gzipped or not, or SciPy's `.npz`.

    Entries keep the file's order. Text gives float64, int64 or complex128, unless `write` recorded another type.

    Args:
        path: A path, or an open file, which is read from where it stands and left open.
        format: `"mtx"`, `"tns"`, `"mtx.gz"`, `"tns.gz"` or `"npz"`. By default, the suffix of the file's name.

    Examples:
        >>> import io
        >>> sparsa.read(io.StringIO("1 1 1.5\\n2 3 4\\n"), format="tns").to_dense().tolist()
        [[1.5, 0.0, 0.0], [0.0, 0.0, 4.0]]
    """
    suffix, is_gzipped = _format_of(path, format)
    prefix = f"{name}: " if (name := streams.name_of(path)) else ""
    try:
        with open(path, "rb") if isinstance(path, (str, os.PathLike)) else contextlib.nullcontext(path) as file:
            if suffix == "npz":
                return npz.read(streams.binary(file))
            with streams.text(file, "r", is_gzipped) as lines:
                return _TEXT_FORMATS[suffix].read(lines)
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{prefix}the file is cut short or damaged: {error}") from None
    except (ValueError, IndexError, TypeError, gzip.BadGzipFile) as error:
        raise ValueError(f"{prefix}{error}") from None


def write(path: File, A: SparseTensor, *, format: str | None = None) -> None:
    """Write `A` so that `read` gives it back exactly.

    Args:
        path: A path, whose file is replaced only once the new one is complete; or an open file, which is left open.
        A: Any sparse tensor, but Matrix Market holds only one matrix.
        format: As for `read`.

    Examples:
        >>> import io
        >>> sparsa.write(file := io.StringIO(), sparsa.eye(2), format="mtx")
        >>> file.getvalue().splitlines()[2:]
        ['2 2 2', '1 1 1.0', '2 2 1.0']
    """
    if isinstance(path, SparseTensor):
        raise TypeError("the file comes first, as in sparsa.write(path, A)")
    check_sparse(A)
    suffix, is_gzipped = _format_of(path, format)
    A = A.detach().cpu()
    with streams.replacing(path) if isinstance(path, (str, os.PathLike)) else contextlib.nullcontext(path) as file:
        if suffix == "npz":
            return npz.write(streams.binary(file), A)
        with streams.text(file, "w", is_gzipped) as lines:
            _TEXT_FORMATS[suffix].write(lines, A)
