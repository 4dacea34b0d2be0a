"""The exceptions and warnings that are particular to sparsa."""

import functools
import importlib.util
import warnings


class SparseEfficiencyError(ValueError):
    """An operation would fill a sparse tensor in, or make a result far larger than its operands."""


class ResultTooLargeError(SparseEfficiencyError, MemoryError):
    """A result does not fit in memory."""


class SparseEfficiencyWarning(UserWarning):
    """An operation took a slow fallback."""


@functools.cache
def warn_slow(message: str) -> None:
    """Report a slow fallback, once for each message."""
    warnings.warn(message, SparseEfficiencyWarning, stacklevel=2)


def require_extra(package: str, extra: str, user: str) -> None:
    """Refuse to go on without an optional package."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f'{user} needs {package}, of the extra "{extra}": pip install "sparsa[{extra}]"')
