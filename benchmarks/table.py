"""Every row. Add one with `@row` in the file of its family."""

import importlib

from benchmarks.harness import ROWS

__all__ = ["ROWS"]

for family in ("products", "structure", "sparse_products", "matching", "attention", "contractions", "sweep", "stress"):
    importlib.import_module(f"benchmarks.{family}")
