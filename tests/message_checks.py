"""A message by `propagate`, checked against the same message by plain gathers and scatters."""

import torch
from torch.testing import assert_close

import sparsa
from sparsa.messages import StandIn

N, M, NNZ = 7, 6, 23


def graph(nnz=NNZ, shape=(N, M), seed=0):
    """Unsorted, with repeats, an empty last row and an empty last column."""
    generator = torch.Generator().manual_seed(seed)
    indices = [torch.randint(size - 1, (nnz,), generator=generator, device="cpu") for size in shape]
    return sparsa.Pattern(torch.stack(indices).to(torch.empty(0).device), shape)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=torch.float64).to(dtype).requires_grad_() for shape in shapes]


def plainly(A, message, rows=(), cols=(), reduce="sum"):
    i, j = A.indices
    messages = message(*[r[i] for r in rows], *[c[j] for c in cols])
    if reduce is None:
        return messages
    function = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
    lines = [messages[i == row] for row in range(A.shape[0])]
    return torch.stack([function(line, 0) if len(line) else line.sum(0) for line in lines])


def fused(A, message, rows=(), cols=(), reduce="sum"):
    out = sparsa.propagate(A, message, rows=rows, cols=cols, reduce=reduce)
    return out.values if reduce is None else out


def derivatives(out, inputs, order):
    """`out` and its gradients up to `order`, along seeded directions."""
    found, generator = [out], torch.Generator().manual_seed(1)
    outputs = [out]
    for remaining in reversed(range(order)):
        outputs = [y for y in outputs if y.requires_grad]
        directions = [torch.randint(-8, 9, y.shape, generator=generator, device="cpu").to(y) / 4 for y in outputs]
        # Through a square, so that a gradient depends on the inputs even where the message is linear.
        loss = sum((y * y * u / 8 + y * u).sum() for y, u in zip(outputs, directions)) + sum(
            x.sum() * 0 for x in inputs
        )
        outputs = torch.autograd.grad(loss, inputs, create_graph=remaining > 0)
        found += outputs
    return found


def check(A, message, rows=(), cols=(), reduce="sum", others=(), order=1, reasons=(), **tolerances):
    """Values and gradients agree, and the functions that were not fused are `reasons`."""
    seen = []

    def watched(*operands):
        seen.extend(x.edges for x in operands[:1] if isinstance(x, StandIn))
        return message(*operands)

    inputs = [x for x in (*rows, *cols, *others) if x.requires_grad]
    ours, expected = (derivatives(way(A, watched, rows, cols, reduce), inputs, order) for way in (fused, plainly))
    assert_close(ours, expected, equal_nan=True, **(tolerances or {"rtol": 1e-9, "atol": 1e-9}))
    if seen and reasons is not None:
        assert seen[0].reasons == list(reasons)
