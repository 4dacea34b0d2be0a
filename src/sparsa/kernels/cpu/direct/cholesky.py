"""A Cholesky factorization: the plans that a structure keeps, and the choice between its two kernels."""

from functools import partial

import torch
from torch import Tensor

from sparsa.kernels.cpu.direct.lanes import LANES, factorize_in_lanes
from sparsa.kernels.cpu.direct.panels import plan_panels
from sparsa.kernels.cpu.direct.parts import Parts, one_part, plan_parts
from sparsa.kernels.cpu.direct.schedule import Schedule, plan_schedule
from sparsa.kernels.cpu.direct.selected import inverse_entries
from sparsa.kernels.cpu.direct.structure import Structure
from sparsa.kernels.cpu.direct.substitution import substitute
from sparsa.kernels.cpu.direct.supernodal import Symbolic, factorize
from sparsa.kernels.cpu.direct.tree import Tree, elimination_tree
from sparsa.kernels.memory import require_room

_LANE_COLUMN = 48  # entries in a typical column of the factor, past which one system fills the registers better


def _is_worth_ordering(structure: Structure) -> bool:
    """Not for one matrix that is factored as it is in the time that ordering takes: a small one, or a full band."""
    is_full_band = structure.envelope <= 8 * structure.nnz
    return structure.copies > 1 or structure.envelope_operations > 10**7 + 3000 * structure.nnz * is_full_band


def tree_of(structure: Structure, reorders: bool = False) -> Tree:
    """The elimination tree of `A + A.T`. It is reordered where that pays, or if `reorders`."""
    whole = structure.symmetrised()[0]
    return whole.kept(elimination_tree, reorders or _is_worth_ordering(whole))


def _plans(structure: Structure, in_lanes: bool) -> tuple[Symbolic, Schedule]:
    tree = tree_of(structure)
    panels, work = plan_panels(structure.entries, tree, pads=not in_lanes)
    return Symbolic(structure.entries, tree, panels), plan_schedule(panels, tree, work)


def _parts(structure: Structure, in_lanes: bool, is_shared: bool) -> Parts:
    _, tree, panels = structure.kept(_plans, in_lanes)[0]
    return plan_parts(panels, tree) if is_shared else one_part(panels)


class Cholesky:
    """The factors of Hermitian matrices in double precision, whose values were given to a precision of `eps`.

    Attributes:
        pivots: `(copies, size)` in the order of elimination: 0 for a negligible one, and -1 for one below that.
        order: The unknown of each.
    """

    def __init__(self, structure: Structure, values: Tensor, eps: float, may_use_lanes: bool = True) -> None:
        self.structure, self.values, self.eps = structure, values, eps
        (whole, self.slots), copies, tree = structure.symmetrised(), structure.copies, tree_of(structure)
        what = f'a factor of {copies * tree.fill:,} entries, which method="cg" does without,'
        require_room(what, copies * tree.fill * values.itemsize, values.device)
        values = values.view(copies, structure.nnz)
        if self.slots is not None:
            values = values.new_zeros(copies, whole.nnz).index_copy_(1, self.slots, values)
        is_narrow = tree.operations <= _LANE_COLUMN * tree.fill
        self.in_lanes = may_use_lanes and 2 * copies >= max(LANES, 3) and is_narrow and values.dtype == torch.float64
        self.plan, schedule = whole.kept(_plans, self.in_lanes)
        self._parts_of = partial(whole.kept, _parts, self.in_lanes)
        if self.in_lanes:
            numbers = factorize_in_lanes(self.plan, values, eps)
        else:
            numbers = factorize(self.plan, schedule, values, eps)
        self.factor, self.pivots, self.order = numbers.factor, numbers.pivots, tree.order

    def substitute(self, b: Tensor) -> Tensor:
        """`A⁻¹ b`, for a contiguous `b` of `(items, size, columns)`."""
        return substitute(self.plan, self._parts_of, self.factor, b)

    def inverse_entries(self) -> Tensor:
        """`A⁻¹` at the entries of `A`."""
        if self.in_lanes:
            return Cholesky(self.structure, self.values, self.eps, may_use_lanes=False).inverse_entries()
        entries = inverse_entries(self.plan, self.factor)
        return (entries if self.slots is None else entries[:, self.slots]).flatten()
