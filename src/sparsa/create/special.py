"""Random tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.arguments import Blocksize, as_blocksize, as_shape
from sparsa.kernels.memory import require_room
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern, grid_of, trusted_pattern
from sparsa.primitives.indices import ranked, unravel
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import require_data, structural


@structural
def _random_pattern(grid: tuple[int, ...], nnz: int, block: Blocksize, generator: Any, device: torch.device) -> Pattern:
    options, count = (
        {"generator": generator, "device": device if generator is None else generator.device},
        math.prod(grid),
    )
    require_room(f"a tensor with {nnz:,} entries", 8 * nnz * len(grid), device)
    if count <= 4 * nnz:
        coords: Tensor = unravel(torch.randperm(count, **options)[:nnz].sort().values, grid)
    else:
        coords = torch.empty(len(grid), 0, dtype=torch.int64, device=options["device"])
    while (missing := nnz - coords.shape[1]) > 0:  # most draws are new, so this ends in a few rounds
        drawn = torch.stack([torch.randint(size, (missing,), **options) for size in grid])
        coords, _ = ranked(torch.cat([coords, drawn], 1), grid)
    return trusted_pattern(coords.to(device), grid, block, increasing=True)


@operation()
def random(
    shape: Sequence[int], density: float | None = None, *, nnz: int | None = None, dense_dim: int = 0,
    blocksize: Sequence[int] | None = None, dtype: torch.dtype | None = None, device: Any = None,
    generator: torch.Generator | None = None,
) -> SparseTensor:  # fmt: skip
    """A coalesced tensor with entries at uniformly random positions: `nnz` of them, or a share `density` (0.01).

    Values are standard normal; integers are from 1 to 9, and bools are true.

    Args:
        shape: The sparse dimensions, then the dense ones.
        density: The share of positions that are stored.
        nnz: Or their number.
        dense_dim: How many of the last dimensions are dense.
        blocksize: `(r, c)` to store whole blocks.
        dtype: By default, torch's.
        device: By default, torch's.
        generator: By default, torch's own.

    Examples:
        >>> sparsa.random((10, 20), 0.1).nnz
        20
    """
    sizes, block, dtype = as_shape(shape), as_blocksize(blocksize), dtype or torch.get_default_dtype()
    if not 0 <= dense_dim <= len(sizes):
        raise ValueError(f"dense_dim must be from 0 to {len(sizes)} for shape {sizes}, not {dense_dim}")
    grid = grid_of(sizes[: len(sizes) - dense_dim], block)
    if density is not None and (nnz is not None or not 0 <= density <= 1):
        raise ValueError(f"give either nnz or a density from 0 to 1, not density={density} and nnz={nnz}")
    nnz = round(math.prod(grid) * (0.01 if density is None else density)) if nnz is None else nnz
    if not 0 <= nnz <= math.prod(grid):
        raise ValueError(f"nnz must be from 0 to {math.prod(grid)} for shape {sizes}, not {nnz}")
    require_data(like := torch.empty(0, device=device))
    device = like.device
    pattern, size = _random_pattern(grid, nnz, block, generator, device), (nnz, *(block or ()), *sizes[len(grid) :])
    options: dict[str, Any] = {"generator": generator, "device": device if generator is None else generator.device}
    is_inexact = dtype.is_floating_point or dtype.is_complex
    values = torch.randn(size, dtype=dtype, **options) if is_inexact else torch.randint(1, 10, size, **options)
    return SparseTensor(pattern, values.to(device, dtype))
