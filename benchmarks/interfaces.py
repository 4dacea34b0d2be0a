"""`python -m benchmarks.interfaces [ROWS]`: each row of the tests' operation table through each interface.

An interface's time is given over that of the plain call, and growth over that of the operands and the result.
"""

import contextlib
import math
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import sparsa
from benchmarks import inputs
from benchmarks.harness import peak_bytes

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import Kind, make
from table import TABLE, Info, Row

ITEMS = 4  # that a vmap maps over
ENTRIES_A_ROW = 12
SIDES = {"small": 48, "large": 12_000}
DENSE_SIDE = 1200  # for "large", where an operand or the result is a dense matrix


class _Sized(Info):
    def like(self, *sparse: int, dense: tuple | None = None) -> Kind:
        """Further sparse operands have rows as long as the first one's."""
        kind = super().like(*sparse, dense=dense)
        return kind._replace(nnz=min(ENTRIES_A_ROW * max(kind.sparse), math.prod(kind.sparse)), order="sorted")


def _operands(row: Row, side: int) -> list[Any]:
    torch.manual_seed(inputs.SEED)
    kind = Kind((side, side), (2,) if row.only == "hybrid" else (), nnz=ENTRIES_A_ROW * side, order="sorted")
    specs = kind, *row.extras(_Sized(kind))
    return [make(spec, torch.float32) if isinstance(spec, Kind) else torch.randn(spec) for spec in specs]


def _is_sparse(x: object) -> bool:
    return isinstance(x, sparsa.SparseTensor)


def _numbers(x: Any) -> torch.Tensor:
    return x.values if _is_sparse(x) else x


def _bytes(row: Row, operands: list[Any]) -> int:
    return sum(_numbers(x).nbytes + (x.nnz * 8 if _is_sparse(x) else 0) for x in (*operands, row.run(*operands)))


def _seconds(call: Callable[..., object], prepare: Callable[[], Any] = tuple) -> float:
    """The least of a few calls, as other work on the machine only adds."""
    times: list[float] = []
    while len(times) < 3 or (sum(times[1:]) < 0.01 and len(times) < 30):
        arguments, start = prepare(), time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


def _interfaces(row: Row, operands: list[Any]) -> dict[str, float]:
    def of_values(*values: torch.Tensor) -> torch.Tensor:
        return _numbers(row.run(*[x.with_values(v) if _is_sparse(x) else v for x, v in zip(operands, values)]))

    torch.compiler.reset()
    compiled, plain = torch.compile(row.run, backend="aot_eager"), _seconds(lambda: row.run(*operands))
    values, batches = ([torch.stack([f(x)] * ITEMS) for x in operands] for f in (_numbers, lambda x: x))
    leaves = [_numbers(x).clone().requires_grad_() for x in operands]
    figures = {
        "µs": plain * 1e6,
        "compile": _seconds(lambda: compiled(*operands)) / plain,
    }
    mapped = {"torch.vmap": (torch.vmap(of_values), values), "sparsa.vmap": (sparsa.vmap(row.run), batches)}
    for name, (call, given) in mapped.items():
        with contextlib.suppress(ValueError):  # a few operations refuse to be mapped
            figures[name] = _seconds(call, lambda: given) / (ITEMS * plain)
    if (out := of_values(*leaves)).requires_grad:
        grad = torch.randn_like(out)
        both_ways = _seconds(lambda: torch.autograd.grad(of_values(*leaves), leaves, grad, allow_unused=True))
        figures["backward"] = both_ways / plain
    return figures


def _growth(row: Row, sides: tuple[int, int]) -> dict[str, float]:
    """Of a first call, as that has all the plans to build."""
    figures = []
    for side in sides:
        operands = _operands(row, side)

        def new() -> list[Any]:
            return [inputs.fresh(x)[0] if _is_sparse(x) else x for x in operands]

        size, arguments = _bytes(row, operands), new()
        figures.append((_seconds(row.run, new) / size, 1 + peak_bytes(lambda: row.run(*arguments)) / size))
    return {"time": figures[1][0] / figures[0][0], "memory": figures[1][1] / figures[0][1]}


def _measured(row: Row) -> dict[str, float]:
    probe = 480
    is_dense = _bytes(row, _operands(row, probe)) >= 4 * probe**2
    large = DENSE_SIDE if is_dense else SIDES["large"]
    figures = {}
    for size, side in (("small", SIDES["small"]), ("large", large)):
        figures |= {f"{size} {name}": x for name, x in _interfaces(row, _operands(row, side)).items()}
    grown = _growth(row, (large, 3804 if is_dense else 10 * large))
    return figures | {f"tenfold {name}": x for name, x in grown.items()}


def main() -> None:
    warnings.simplefilter("ignore")
    columns: dict[str, dict[str, float]] = {}
    for name, row in TABLE.items():
        if re.search(sys.argv[1] if sys.argv[1:] else "", name):
            try:
                figures = _measured(row)
            except (ValueError, IndexError, RuntimeError) as error:  # a row that is written for one shape
                print(f"{name:22}not timed: {str(error).partition(chr(10))[0][:120]}", flush=True)
                continue
            print(f"{name:22}", *(f"{key.split()[1]} {x:<7.3g}" for key, x in figures.items()), flush=True)
            for key, x in figures.items():
                columns.setdefault(key, {})[name] = x
    for key, column in columns.items():
        worst = ", ".join(f"{name} {column[name]:.3g}" for name in sorted(column, key=column.__getitem__)[:-5:-1])
        print(f"= {key}: median {statistics.median(column.values()):.3g} of {len(column)}; the most: {worst}")


if __name__ == "__main__":
    main()
