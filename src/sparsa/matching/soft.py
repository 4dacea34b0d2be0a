"""Soft linear assignment, by Sinkhorn's iteration."""

import math
from collections.abc import Callable
from functools import partial
from operator import gt

import torch
from torch import Tensor

from sparsa.arguments import as_count
from sparsa.kernels.memory import accumulator, as_dtype
from sparsa.matching.extents import Count, Extents, extents_of, filled
from sparsa.matching.scores import as_scores, result_dtype
from sparsa.ops.operands import cached_on_shapes
from sparsa.primitives import bound, is_untracked
from sparsa.primitives.matching import balance

Balancer = Callable[[Tensor], Tensor]


@cached_on_shapes
def _balance_in(steps: int) -> Callable[[Tensor, Tensor], Tensor]:
    """The primitive has no pattern to keep its prepared calls on."""
    return bound(balance, steps)


def even_balancer(extents: Extents, steps: int, like: Tensor) -> Balancer:
    """Sinkhorn's iteration as a function of `(items, height, width)` logits like `like`, which are not empty.

    Each row sums to 1, and the columns tend to equal sums.
    """
    padding, weights = extents.padding(like.device), like.new_ones(extents.shape[:2])
    run = _balance_in(steps)
    return lambda logits: run(filled(logits, padding, -math.inf), weights).exp()


def _wide_balancer(extents: Extents, steps: int, like: Tensor) -> Balancer:
    """For items with no more rows than columns. A last row stands for all that an item lacks to be square."""
    if extents.rows == extents.cols:
        return even_balancer(extents, steps, like)
    padding = extents.padding(like.device)
    rows, cols = (torch.tensor(counts, device=like.device)[:, None, None] for counts in (extents.rows, extents.cols))
    weights = torch.cat([like.new_ones(extents.shape[:2]), (cols - rows)[:, 0].clamp(min=1)], 1)
    is_unused = (torch.arange(extents.width, device=like.device) >= cols) | (rows == cols)

    def run(logits: Tensor) -> Tensor:
        logits = filled(logits, padding, -math.inf)
        # Level with the best score, the last row leaves the result the same when a constant is added to all scores.
        spare = torch.where(is_unused, -math.inf, logits.amax((1, 2), keepdim=True))
        return _balance_in(steps)(torch.cat([logits, spare], 1), weights)[:, :-1].exp()

    return run


def oriented(
    prepare: Callable[[Extents], Balancer], extents: Extents, flips: list[bool], device: torch.device
) -> Balancer:
    """The balancer that `prepare` makes, which sees each item transposed if `flips` says so."""
    if not any(flips):
        return prepare(extents)
    if all(flips):
        transposed = prepare(extents.transposed())
        return lambda logits: transposed(logits.mT).mT
    groups = {kind: [item for item, flip in enumerate(flips) if flip == kind] for kind in (False, True)}
    parts = [
        (torch.tensor(items, device=device), oriented(prepare, extents.of(items), [kind], device))
        for kind, items in groups.items()
    ]
    places = torch.cat([items for items, _ in parts]).argsort()
    return lambda logits: torch.cat([run(logits[items]) for items, run in parts])[places]


def sinkhorn(
    scores: Tensor,
    n1: Count | None = None,
    n2: Count | None = None,
    *,
    temperature: float | Tensor = 1,
    steps: int = 20,
) -> Tensor:
    """A soft assignment: `exp(scores / temperature)`, with its rows and columns scaled in turn.

    Each line of the shorter side sums to 1, as does each row of a square. The other lines tend to at most 1 with more
    steps, and the result then tends to `hungarian`'s as the temperature falls. It has gradients of every order.

    Args:
        scores: `(..., n1, n2)`. `-inf` forbids a pair, and a line that is all `-inf` gives zeros.
        n1: How many rows count, in all items or in each. The rest are padding, and give zeros.
        n2: Likewise for the columns.
        temperature: A positive number, or a tensor that broadcasts to `scores` and may be learned.
        steps: How many times both sides are scaled.

    Examples:
        >>> sparsa.matching.sinkhorn(torch.tensor([[-1001.0, -1002], [-1002, -1004]]))
        tensor([[0.3775, 0.6225],
                [0.6225, 0.3775]])
    """
    scores, steps = as_scores(scores, "scores"), as_count(steps, "steps", 1)
    extents, dtype = extents_of(scores.shape, n1, n2), result_dtype(scores.dtype, "scores")
    logits = as_dtype(scores, accumulator(dtype))
    if isinstance(temperature, Tensor):  # only the scores that count may reach its gradient, as 0 * inf is NaN
        if temperature.is_cpu and is_untracked(plain := temperature.detach()) and (plain <= 0).any():
            raise ValueError(f"temperature must be positive, not {plain.min().item()}: learn its logarithm")
        is_out = filled((logits == -math.inf).reshape(extents.shape), extents.padding(logits.device), True)
        is_out = is_out.view(scores.shape)
        logits = (logits.masked_fill(is_out, 0) / temperature.to(logits.dtype)).masked_fill(is_out, -math.inf)
    elif not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}: the limit at 0 is hungarian")
    elif temperature != 1:
        logits = logits / temperature
    if logits.numel():
        prepare, is_tall = partial(_wide_balancer, steps=steps, like=logits), [*map(gt, extents.rows, extents.cols)]
        logits = oriented(prepare, extents, is_tall, logits.device)(logits.reshape(extents.shape))
    return as_dtype(logits.reshape(scores.shape), dtype)
