"""Whole jobs, each written as a user would write it with sparsa, and with the best tools without it."""

from collections.abc import Callable
from typing import Any, NamedTuple

NAMES = "full_graph small_graphs sampled_epochs recommender matching inverse_problem pruned_transformer".split()
OURS = "sparsa"


class Job(NamedTuple):
    """Each of `scripts` takes what `load` gives, and returns its `measure`, in which all agree within `tolerance`.

    Both are pickled for a new process. The data holds no sparse tensor, so that sparsa starts within the timing.
    A peer's name may say "1 thread"; "compiled", for a first run of its own; and "pyg-lib", for that environment.
    """

    title: str
    load: Callable[[], Any]
    scripts: dict[str, Callable[[Any], float]]
    measure: str
    tolerance: float
