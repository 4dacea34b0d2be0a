"""Every row. Add one with `@row` in the file of its family."""

import importlib

from benchmarks.harness import ROWS

__all__ = ["ROWS"]

FAMILIES = """products small structure sparse_products matching attention models messages sampling graphs
    solving iterative layers contractions ranks sweep words files stress"""
for family in FAMILIES.split():
    importlib.import_module(f"benchmarks.{family}")
