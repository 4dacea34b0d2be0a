"""Whole jobs, each written as a user would write it with sparsa, and with the best tools without it."""

from collections.abc import Callable
from typing import Any, NamedTuple

NAMES = "full_graph small_graphs sampled_epochs recommender matching inverse_problem pruned_transformer".split()
OURS = "sparsa"


class Job(NamedTuple):
    """Each of `scripts` takes what `load` gives, and returns its `measure`, in which all agree within `tolerance`.

    The end of a peer's name may say "1 thread". One whose name says "compiled" has a first run of its own, as we do.
    """

    title: str
    load: Callable[[], Any]
    scripts: dict[str, Callable[[Any], float]]
    measure: str
    tolerance: float
