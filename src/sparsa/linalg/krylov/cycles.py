"""What the iterative methods share: their operands, their result, and the loop around a step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.memory import empty, zeros
from sparsa.primitives.recurrences import Map, State, Step, Total, Variables, repeating, sums_of_squares


class Operator(NamedTuple):
    """A batch of matrices as the methods see it. If its rows are split over processes, `total` adds up their sums."""

    product: Map
    precondition: Map | Tensor  # a tensor is a diagonal, (items, size, 1)
    total: Total | None = None

    def preconditioned(self, x: Tensor) -> Tensor:
        return self.precondition * x if isinstance(self.precondition, Tensor) else self.precondition(x)

    def norms(self, x: Tensor) -> Tensor:
        """Of each column of each item, as `(items, 1, columns)`."""
        return sums_of_squares(x, self.total).sqrt()

    def variables(self, b: Tensor, goal: Tensor, vectors: str, reals: str, numbers: str = "") -> Variables:
        """The residual `r`, its square `rr` and its `goal`; and zeros for `x` and for each of the other names."""
        scalars = {name: torch.zeros_like(goal) for name in reals.split()}
        scalars |= {name: torch.zeros_like(goal, dtype=b.dtype) for name in numbers.split()}
        return Variables(
            {"r": empty(b.shape, b).copy_(b)} | {name: zeros(b.shape, b) for name in ("x", *vectors.split())},
            {"goal": goal.contiguous(), "rr": torch.ones_like(goal)} | scalars,
            {"product": self.product, "precondition": self.precondition},
        )


class Progress(NamedTuple):
    """An approximate solution. A column has `arrived` if the method's own residual has, and is `stuck` if it cannot."""

    x: Tensor
    steps: int
    arrived: Tensor
    stuck: Tensor


# Of right-hand sides of norm 1, the squared residual to reach for each, and the most steps to take. It starts from 0.
Cycle = Callable[[Operator, Tensor, Tensor, int], Progress]


def ratio(a: Tensor, b: Tensor, is_wanted: Tensor) -> Tensor:
    """`a / b`, or 0 where it is not wanted: a column that has stopped stays finite, and keeps its solution."""
    return (a / b).where(is_wanted & (b.abs() > 0), 0)


def is_running(s: State) -> Tensor:
    """A column runs while its squared residual `rr` is above its `goal`. A negative `rr` says that it is stuck."""
    return s.rr > s.goal


def stop_unless(s: State, is_sound: Tensor) -> None:
    """Mark the running columns that are not sound as stuck."""
    s.rr = s.rr.where(is_sound, (-s.rr).where(is_running(s), s.rr))


def iterate(start: Step, step: Step, variables: Variables, budget: int, total: Total | None = None) -> Progress:
    """Take `start`, and then `step` until no column runs. Looking waits for the device, so it grows rarer."""
    repeating(start, variables, total)(1)
    repeat, scalars, steps = repeating(step, variables, total), variables.scalars, 0
    while steps < budget:
        repeat(times := min(max(steps // 12, 8), budget - steps))
        steps += times
        if not (scalars["rr"] > scalars["goal"]).any():
            break
    stuck = ~(scalars["rr"] >= 0)
    return Progress(variables.vectors["x"], steps, (scalars["rr"] <= scalars["goal"]) & ~stuck, stuck)
