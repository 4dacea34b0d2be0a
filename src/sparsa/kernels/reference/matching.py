"""The inner loops of graph matching."""

import torch
from torch import Tensor

from sparsa.kernels.records import EdgePairs, Launch


def pair_edges(pairs: EdgePairs, coords: Tensor, origins: Tensor) -> None:
    """List the row and column of each entry of an affinity matrix, and where its value lies among the scores.

    Row `(item, i, a)` holds its node score, if there are any, and then each edge of `i` with each edge of `a`.
    """
    (first, second, indptr, node_scores), cols = pairs, coords[1]
    row = torch.repeat_interleave(indptr.diff(), output_size=len(cols)).long()
    rank = torch.arange(len(cols), device=cols.device) - indptr[row] - int(node_scores > 0)
    coords.copy_(row % (first.nodes * second.nodes))
    origins.copy_(row)
    if len(first.targets) and len(second.targets):
        item = row // (first.nodes * second.nodes)
        i, a = row // second.nodes, item * second.nodes + row % second.nodes
        degree = second.indptr.diff()[a].clamp(min=1)
        p = (first.indptr[i] + rank // degree).clamp(0, len(first.targets) - 1)
        q = (second.indptr[a] + rank % degree).clamp(0, len(second.targets) - 1)
        score = node_scores + (item * first.width + first.numbers[p]) * second.width + second.numbers[q]
        cols.copy_(torch.where(rank < 0, cols, first.targets[p].long() * second.nodes + second.targets[q]))
        origins.copy_(torch.where(rank < 0, origins, score))


def _log_total(logits: Tensor, dim: int, weights: Tensor | None = None) -> Tensor:
    """The logarithm of a line's sum, or 0 if all of it is forbidden."""
    top = logits.detach().amax(dim, keepdim=True)
    top = top.masked_fill(top == -torch.inf, 0)
    terms = (logits - top).exp()
    total = (terms if weights is None else terms * weights[..., None]).sum(dim, keepdim=True)
    return top + total.masked_fill(total == 0, 1).log()


def balanced(logits: Tensor, weights: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Make the exponentials of each column sum to 1 and then those of each row, `steps` times over.

    `logits` is `(items, rows, cols)`. In a column's sum, row `i` counts `weights[item, i]` times, which is at least 1.
    Also gives what was subtracted: `(items, steps, cols + rows)`.
    """
    shifts = []
    for _ in range(steps):
        logits = logits - (of_cols := _log_total(logits, 1, weights))
        logits = logits - (of_rows := _log_total(logits, 2))
        shifts.append(torch.cat([of_cols[:, 0], of_rows[..., 0]], 1))
    return logits, torch.stack(shifts, 1)


def balance(shape: torch.Size, steps: int, dtype: torch.dtype) -> Launch:
    """`balanced`, as a launch."""

    def launch(logits: Tensor, weights: Tensor, out: Tensor, shifts: Tensor) -> None:
        for target, result in zip((out, shifts), balanced(logits, weights, steps)):
            target.copy_(result)

    return launch


def balance_gradient(shape: torch.Size, steps: int, dtype: torch.dtype) -> Launch:
    """The gradient of `balanced`, from its results. It undoes the steps one by one, so that none need be kept."""

    def launch(grad: Tensor, logits: Tensor, shifts: Tensor, weights: Tensor, out: Tensor) -> None:
        of_cols, of_rows = shifts.split([shape[2], shape[1]], 2)
        out.copy_(grad)
        for step in reversed(range(steps)):
            out.addcmul_(logits.exp(), out.sum(2, keepdim=True), value=-1)
            logits = logits + of_rows[:, step, :, None]
            out.addcmul_(logits.exp().mul_(weights[..., None]), out.sum(1, keepdim=True), value=-1)
            logits += of_cols[:, step, None]

    return launch
