"""The exceptions and warnings that are particular to sparsa."""

import functools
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
