"""From a path or the caller's open file to the stream that a format needs."""

import contextlib
import errno
import gzip
import io
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO, Literal, TextIO, cast

File = str | os.PathLike | IO


def name_of(file: File) -> str | None:
    """The path, or the name that the file was opened by."""
    if isinstance(file, (str, os.PathLike)):
        return os.fspath(file)
    if not (hasattr(file, "read") or hasattr(file, "write")):
        raise TypeError(f"expected a path or an open file, not {type(file).__name__}: wrap bytes in io.BytesIO")
    name = getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, (str, os.PathLike)) else None


def is_gzip(file: File) -> bool:
    """Whether `file` came from `gzip.open`, and so does its own compressing."""
    return isinstance(getattr(file, "buffer", file), gzip.GzipFile)


def _is_text(file: IO) -> bool:
    return hasattr(file, "encoding")  # `tempfile`'s wrappers are no `TextIOBase`


def binary(file: IO) -> BinaryIO:
    """`file`, if it holds bytes."""
    if _is_text(file):
        raise ValueError("a compressed format holds bytes, not text: open the file in binary mode")
    return cast(BinaryIO, file)


@contextlib.contextmanager
def text(file: IO, mode: Literal["r", "w"], is_gzipped: bool) -> Iterator[TextIO]:
    """`file` as text. It stays open afterwards."""
    with gzip.GzipFile("", mode, fileobj=binary(file), mtime=0) if is_gzipped else contextlib.nullcontext(file) as raw:
        if _is_text(cast(IO, raw)):
            yield cast(TextIO, raw)
            return
        lines = io.TextIOWrapper(cast(BinaryIO, raw), "utf-8", "replace", newline="\n" if mode == "w" else None)
        try:
            yield lines
        finally:
            lines.detach()


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete. Errors name `path`."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device is written to, never replaced
            with open(path, "wb") as file:
                yield file
            return
        target = Path(path).resolve()
        mode = target.stat().st_mode if target.exists() else None
        if mode is not None and not (mode & 0o222 and os.access(target, os.W_OK)):  # a rename would not ask
            raise PermissionError(errno.EACCES, "The file is read-only")
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with open(partial, "wb") as file:
                if mode is not None:
                    partial.chmod(mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
