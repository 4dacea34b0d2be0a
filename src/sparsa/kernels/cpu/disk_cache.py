"""Machine code on disk, a file for each specialisation. A file that is missing or damaged only costs a compilation.

A file is named `module-version-specialisation.kernel`, and starts with a checksum of that name and its code.
"""

import contextlib
import functools
import hashlib
import re
import uuid
from pathlib import Path

from numba.core.caching import FunctionCache

_ROOT = Path(__file__).parents[3]
_IMPORT = re.compile(rb"^from (sparsa\.kernels[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(data: bytes) -> str:
    """A short name for `data`."""
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def _source(module: str) -> bytes:
    try:
        return _ROOT.joinpath(*module.split(".")).with_suffix(".py").read_bytes()
    except OSError:
        return b""


@functools.cache
def _imports(module: str) -> list[str]:
    """The modules of kernels that `module` imports, or imports from."""
    found = []
    for origin, names in _IMPORT.findall(_source(module)):
        found += [origin] if _source(origin.decode()) else [origin + b"." + n for n in re.findall(rb"\w+", names)]
    return [name.decode() for name in found]


@functools.cache
def version(module: str) -> str:
    """A digest of all the source that the kernels of `module` can reach: its own, and that of what it imports."""
    reached = [module]
    for name in reached:
        reached += sorted(set(_imports(name)) - set(reached))
    return digest(b"".join(map(_source, reached)))


@functools.cache
def _folder() -> Path | None:
    """Where Numba would cache this installation's functions, if anywhere is writable."""
    try:
        return Path(FunctionCache(digest).cache_path)
    except RuntimeError:
        return None


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    """The code that was written under `name`, if it is there and whole."""
    if (folder := _folder()) is not None:
        with contextlib.suppress(OSError):
            data = (folder / f"{name}.kernel").read_bytes()
            if data[:_CHECKSUM_BYTES] == _checksum(name, data[_CHECKSUM_BYTES:]):
                return data[_CHECKSUM_BYTES:]
    return None


def write(name: str, code: bytes) -> None:
    """Keep `code` if the disk allows. Other processes see all of it or none."""
    if (folder := _folder()) is None or not _source(name.partition("-")[0]):  # with no source, no change would show
        return
    _remove_old_versions(folder)
    partial = folder / f"{name}.{uuid.uuid4().hex}.kernel"
    with contextlib.suppress(OSError):
        try:
            partial.write_bytes(_checksum(name, code) + code)
            partial.replace(folder / f"{name}.kernel")
        finally:
            partial.unlink(missing_ok=True)


@functools.cache
def _remove_old_versions(folder: Path) -> None:
    for path in (*folder.glob("sparsa.*.kernel"), *folder.glob("runtime.*.nb[ci]")):  # the latter are sparsa 0.1's
        module, _, rest = path.name.partition("-")
        if not rest.startswith(version(module)):
            with contextlib.suppress(OSError):
                path.unlink()
