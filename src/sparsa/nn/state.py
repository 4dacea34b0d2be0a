"""What a `SparseParameter` puts in a state dict, and how that is checked before anything is overwritten."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.arguments import as_blocksize, as_shape
from sparsa.entries import check_dense
from sparsa.nn import positions
from sparsa.nn.checksum import BITS, Signed, checksums_in
from sparsa.pattern import Pattern, grid_of, shape_of
from sparsa.torch_internals import structural
from sparsa.versions import STATE_DICT_VERSION, check_version

KEYS = ("values", "checksum", "mask", "header", "positions", "indices")  # version 1 has `indices` for `positions`


class Refused(Exception):
    """A state dict does not fit the module. `load_state_dict` reports it among its own complaints."""


class State(NamedTuple):
    """All of a `SparseParameter`, known to fit together."""

    signed: Signed
    values: Tensor
    mask: Tensor | None


def header_of(pattern: Pattern) -> Tensor:
    """The format version, the block size or two zeros, and the sparse shape."""
    return torch.tensor([STATE_DICT_VERSION, *(pattern.blocksize or (0, 0)), *pattern.shape], device=pattern.device)


@structural
def positions_of(pattern: Pattern) -> Tensor:
    """The indices, packed into bytes."""
    return torch.from_numpy(positions.pack(pattern.columns().cpu().numpy(), pattern.grid)).to(pattern.device)


def _saved_pattern(saved: Mapping[str, Tensor], own: Pattern, nnz: int) -> Pattern:
    header = saved["header"] if "header" in saved else header_of(own)
    if header.dtype != torch.int64 or header.ndim != 1 or not len(header):
        raise ValueError(f"the saved 'header' is damaged: it must be a vector of int64, not of {header.dtype}")
    version, *numbers = header.tolist()
    check_version(version, STATE_DICT_VERSION)
    shape, block = as_shape(numbers[2:]), as_blocksize(numbers[:2] if any(numbers[:2]) else None)
    if "indices" in saved:
        return Pattern(saved["indices"], shape, block)
    if saved["positions"].dtype != torch.uint8:
        raise ValueError(f"the saved 'positions' are damaged: they must be uint8, not {saved['positions'].dtype}")
    grid = grid_of(shape, block)
    coords, is_transposed = positions.unpack(saved["positions"].cpu().numpy(), grid, nnz)
    if not is_transposed:
        return Pattern(torch.from_numpy(coords), shape, block)
    # As the transpose of a sorted pattern, it is again known to have no repeats.
    dims = [*range(len(grid) - 2), len(grid) - 1, len(grid) - 2]
    block = block and (block[1], block[0])
    return Pattern(torch.from_numpy(coords[dims]), shape_of([grid[dim] for dim in dims], block), block).permuted(dims)


@structural
def checked_state(saved: Mapping[str, Tensor], own: State) -> State:
    """What a module that holds `own` will hold after loading `saved`, whose keys are among `KEYS`."""
    for name, tensor in saved.items():
        if not isinstance(tensor, Tensor):
            raise Refused(f"expected a torch.Tensor for {name!r} in the checkpoint, but got {type(tensor).__name__}")
    signed, values = own.signed, saved.get("values", own.values)
    if "positions" in saved or "indices" in saved:
        signed = Signed(_saved_pattern(saved, signed.pattern, len(values) if values.ndim else 0))
    elif "header" in saved and saved["header"].tolist()[1:] != header_of(signed.pattern).tolist()[1:]:
        raise Refused("the checkpoint has another shape or block size, but no 'positions'")
    signs = saved.get("checksum")
    if signs is not None and not signs.is_meta and (signs.shape != (BITS,) or checksums_in(signs) != {signed.checksum}):
        raise Refused("the checkpoint's 'positions' are missing or damaged: they do not match its 'checksum'")
    if signed.checksum == own.signed.checksum and signed.pattern.to(own.signed.pattern.device) == own.signed.pattern:
        signed = own.signed  # with its plans
    elif "values" not in saved:
        raise Refused("the checkpoint has another pattern, but no 'values' for it")
    check_dense(values, "the saved values")
    leading = (signed.pattern.nnz, *(signed.pattern.blocksize or ()))
    if values.shape[: len(leading)] != leading:
        raise Refused(f"size mismatch: values of shape {tuple(values.shape)} for {signed.pattern}")
    is_whole = "values" in saved and signed is not own.signed
    mask = saved.get("mask", None if is_whole else own.mask)
    if mask is not None and mask.shape != values.shape:
        raise Refused(f"size mismatch: a mask of shape {tuple(mask.shape)} for values of shape {tuple(values.shape)}")
    return State(signed, values, mask)
