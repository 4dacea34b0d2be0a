"""A lowered program as the source of a Triton kernel. It holds nothing of the user's but sizes.

A step is a block `(pieces, *axes)`, each axis padded to a power of two. The axes are the coarsest that let every spread
insert whole axes and every total sum them. A block has size 1 along an axis that it does not vary in.
"""

import itertools
import math
from collections.abc import Sequence

import torch

from sparsa.kernels.gpu.runtime import padded
from sparsa.kernels.messages.expression import COL, ENTRY, ROW, SHARED, Program, Step

Axes = list[tuple[int, int]]  # the size and the stride of each, the outermost first

NAME = "message"
_FORMULAS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "{} * -1",  # Triton's own minus subtracts from 0, and loses the sign of zero
    "lt": "({} < {}).to(REAL)",
    "le": "({} <= {}).to(REAL)",
    "eq": "({} == {}).to(REAL)",
    "where": "tl.where({} != 0, {}, {})",
} | {name: f"tl.{name}({{}})" for name in "abs sqrt exp log floor sin cos erf".split()}
_STARTS = {"sum": "0", "max": 'float("-inf")', "min": 'float("inf")'}
_MERGES = {
    "sum": "{total} + tl.where({stored}, {new}, 0)",
    "max": "tl.where({stored} & (({new} > {total}) | ({new} != {new})), {new}, {total})",
    "min": "tl.where({stored} & (({new} < {total}) | ({new} != {new})), {new}, {total})",
}


def _unify(step: Step, own: set[int], of_args: list[set[int]]) -> None:
    """Give a step and its arguments each other's cuts, which are the strides at which one axis ends."""
    if step.op in ("spread", "total"):
        _, count, inner = step.detail
        large, small = (own, of_args[0]) if step.op == "spread" else (of_args[0], own)
        large |= {inner, inner * count, *[cut if cut < inner else cut * count for cut in small]}
        small |= {cut if cut <= inner else cut // count for cut in large if not inner < cut < inner * count}
    else:
        own.update(*of_args)
        for cuts in of_args:
            cuts |= own


def axes_of(program: Program) -> list[Axes] | None:
    """The axes of each step; or `None` if one is viewed in ways that no axes suit, such as `(2, 3)` and `(3, 2)`."""
    cuts, known = [{1, math.prod(step.shape)} for step in program.steps], 0
    while known < (known := sum(map(len, cuts))):
        for step, own in zip(program.steps, cuts):
            _unify(step, own, [cuts[arg] for arg in step.args if program.steps[arg].shape])
        if any([high % low for own in cuts for low, high in itertools.pairwise(sorted(own))]):
            return None
    return [[(high // low, low) for low, high in itertools.pairwise(sorted(own))][::-1] for own in cuts]


def block_size(axes: Axes) -> int:
    """The elements of a step's block, for each piece."""
    return math.prod([padded(size) for size, _ in axes])


def _type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch", "tl")


def _indexed(kept: Sequence[bool]) -> str:
    """The subscript that inserts an axis wherever `kept` is false."""
    return "" if all(kept) else "[" + ", ".join([":" if keeps else "None" for keeps in kept]) + "]"


def _by_piece(name: str, axes: Axes) -> str:
    return name + _indexed([True, *[False] * len(axes)])


def _ranges(axes: Axes) -> list[str]:
    places = range(len(axes))
    return [f"tl.arange(0, {padded(axes[n][0])})" + _indexed([False, *[m == n for m in places]]) for n in places]


def _offsets(axes: Axes) -> str:
    return " + ".join([f"{at} * {stride}" for at, (_, stride) in zip(_ranges(axes), axes)]) or "tl.arange(0, 1)"


def _bounds(axes: Axes) -> list[str]:
    """For each axis, the test that leaves out its padding, or nothing."""
    return [f"({at} < {size})" * (size < padded(size)) for at, (size, _) in zip(_ranges(axes), axes)]


def _mask(axes: Axes, live: str | None) -> str:
    return " & ".join(filter(None, [live and _by_piece(live, axes), *_bounds(axes)])) or "None"


def _address(base: str, index: str | None, axes: Axes) -> str:
    size = math.prod([size for size, _ in axes])
    return f"{base} + {f'{_by_piece(index, axes)} * {size} + ' if index else ''}({_offsets(axes)})"


def _shape(axes: Axes) -> str:
    return "(PIECES, " + ", ".join([str(padded(size)) for size, _ in axes]) + ")"


_INDEX = {SHARED: (None, None), ROW: ("row", "exists"), COL: ("col", "stored"), ENTRY: ("entry", "stored")}


def _expression(step: Step, own: Axes, all_axes: Sequence[Axes]) -> str:
    op, args, detail = step.op, [f"v{arg}" for arg in step.args], step.detail
    if op == "constant":
        return f'tl.full({"(1,)" if step.shape else "()"}, float("{detail!r}"), REAL)'
    if op == "number":
        return f"tl.broadcast_to(number{detail}.to(tl.int64).to(tl.float64, bitcast=True).to(REAL), (1,))"
    if op == "input":
        index, live = _INDEX[detail[1]]
        mask = _mask(own, live)
        return f"tl.load({_address(f'input{detail[0]}', index, own)}{f', {mask}, 0' * (mask != 'None')}).to(REAL)"
    if op == "round":
        return f"{args[0]}.to(tl.float32).to({_type(detail)}).to(REAL)"
    if op not in ("spread", "total"):
        return _FORMULAS[op].format(*args)
    _, count, inner = detail
    large = own if op == "spread" else all_axes[step.args[0]]
    is_repeated = [inner <= stride < inner * count for _, stride in large]
    if op == "spread":
        return args[0] + _indexed([True, *[not repeated for repeated in is_repeated]])
    inside = [f"({at} < {size})" for at, (size, _), repeated in zip(_ranges(large), large, is_repeated) if repeated]
    total = f"tl.where({' & '.join(inside)}, {args[0]}, 0)"  # which also broadcasts it along those axes
    for axis in reversed(range(len(large))):
        total = f"tl.sum({total}, {axis + 1})" if is_repeated[axis] else total
    return total


def source_of(program: Program, axes: Sequence[Axes], numbers: int) -> str:
    """A kernel whose programs take blocks of `PIECES` pieces in turn, and step through their entries together."""
    before: list[list[str]] = [[], [], []]  # the lines at the start of the kernel, of a block, and of an entry
    after: list[list[str]] = [[], [], []]
    levels: list[int] = []
    for n, step in enumerate(program.steps):
        level = {SHARED: 0, ROW: 1}.get(step.detail[1], 2) if step.op == "input" else 0
        levels.append(max([level, *[levels[arg] for arg in step.args]]))
        before[levels[n]].append(f"v{n} = {_expression(step, axes[n], axes)}")
    for n, (result, (place, _, reduction)) in enumerate(zip(program.results, program.outputs)):
        own, total = axes[result], f"total{n}"
        if place == ENTRY:
            value = f"v{result}.to(output{n}.dtype.element_ty)"
            after[2].append(f"tl.store({_address(f'output{n}', 'entry', own)}, {value}, {_mask(own, 'stored')})")
            continue
        merged = _MERGES[reduction].format(total=total, new=f"v{result}", stored=_by_piece("stored", own))
        before[place == ROW].append(f"{total} = tl.full({_shape(own)}, {_STARTS[reduction]}, REAL)")
        after[2].append(f"{total} = {merged}")
        if place == ROW:
            value = f"tl.where({_by_piece('length', own)} > 0, {total}, 0)"
            where = f"{_by_piece('target', own)}, {program.shapes[n][0]}, {_offsets(own)}"
            after[1].append(f"store_pieces(output{n}, partial{n}, {where}, {value}, {_mask(own, 'exists')})")
        else:
            address = _address(f"partial{n} + tl.program_id(0) * {program.shapes[n][0]}", None, own)
            after[0].append(f"tl.store({address}, tl.sum({total}, 0, keep_dims=True), {_mask(own, None)})")
    parameters = [
        *"starts lengths targets owners count cols order".split(),
        *[f"number{n}: tl.int64" for n in range(numbers)],
        *[f"input{n}" for n in program.inputs],
        *[f"{kind}{n}" for kind in ("output", "partial") for n in range(len(program.outputs))],
    ]
    each_entry = [
        "stored = rank < length",
        "col, entry = through(cols, start + rank, stored), through(order, start + rank, stored)",
        *before[2],
        *after[2],
    ]
    each_block = [
        "piece = tl.arange(0, PIECES).to(tl.int64) + tl.cast(block, tl.int64) * PIECES",
        "start, length = load_pieces(starts, lengths, piece, count)",
        "exists = length >= 0",
        "row, target = through(owners, piece, exists), through(targets, piece, exists)",
        *before[1],
        *_nested("for rank in range(0, tl.max(length)):", each_entry),
        *after[1],
    ]
    blocks = _nested("for block in range(tl.program_id(0), tl.cdiv(count, PIECES), tl.num_programs(0)):", each_block)
    head = f"def {NAME}({', '.join(parameters)}, PIECES: tl.constexpr, REAL: tl.constexpr):"
    return "\n".join(_nested(head, [*before[0], *blocks, *after[0]])) + "\n"


def _nested(head: str, body: Sequence[str]) -> list[str]:
    return [head, *["    " + line for line in body]]
