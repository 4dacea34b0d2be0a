"""A sparse tensor that a module holds: trained, or fixed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import functional

from sparsa.entries import check_dense, check_sparse, pattern_of, wrap
from sparsa.nn.checksum import Signed
from sparsa.nn.rewiring import carry_state, check_optimizer, moves_between
from sparsa.nn.state import KEYS, Refused, State, checked_state, header_of, positions_of
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import is_plain, structural, version_of
from sparsa.torch_internals.surgery import member

_CALL_IT = "a SparseParameter is a module: call it to get its tensor, as in weight() @ x"


class SparseParameter(torch.nn.Module):
    """A sparse tensor in a module. Call it to get the tensor.

    `values` is an ordinary parameter, so any optimizer works. The state dict holds the pattern too, and loading one
    with another pattern replaces it, and drops the gradient.

    Args:
        A: The tensor. Its pattern is shared, and its values are copied.
        requires_grad: `False` holds a fixed graph. Its values may then be integers or booleans too, which are saved
            and moved, but are not among the `parameters()`, so that nothing averages them.
        mask: Booleans in the shape of `A.values`. Where it is false, a value counts as zero and is not trained.

    Examples:
        >>> graph = sparsa.nn.SparseParameter(sparsa.eye(2), requires_grad=False)
        >>> (graph() @ torch.tensor([1.0, 2.0])).tolist()
        [1.0, 2.0]
    """

    values: Tensor
    checksum: Tensor
    mask: Tensor | None
    header = positions = None  # only in the state dict, but torch's tools look each of its keys up as an attribute

    def __init__(self, A: SparseTensor, requires_grad: bool = True, *, mask: Tensor | None = None) -> None:
        super().__init__()
        check_sparse(A)
        values = A.values.detach().clone(memory_format=torch.contiguous_format)
        if requires_grad and not _is_inexact(values):
            raise TypeError(f"values of {A.dtype} cannot be trained: convert them, or pass requires_grad=False")
        if mask is not None:
            check_dense(mask, "mask", A.device)
            if mask.shape != values.shape:
                raise ValueError(f"the mask must have the values' shape {tuple(values.shape)}, not {tuple(mask.shape)}")
        self.values = torch.nn.Parameter(values, requires_grad) if _is_inexact(values) else values
        self.register_buffer("mask", _as_buffer(mask))
        self._hold(Signed(A.pattern))
        self.register_state_dict_post_hook(_describe)
        self.register_load_state_dict_pre_hook(_make_room)
        self.register_load_state_dict_post_hook(_refresh)

    def _hold(self, signed: Signed) -> None:
        """Make `signed` this module's own pattern, beside the values."""
        # `_own` outlives the loan of another pattern by `torch.func.functional_call`.
        self._own = self._signed = signed.to(self.values.device)
        self._seen: tuple[weakref.ref, int] | None = None
        self.register_buffer("checksum", signed.signs(self.values.device))

    def _current(self) -> Signed:
        """The pattern that the checksum names. It is read only after a write, as reading waits for the device."""
        signs: Tensor = member(self, "checksum")
        seen = self._seen
        if seen is None or seen[0]() is not signs or seen[1] != version_of(signs):
            if is_plain(torch.func.debug_unwrap(signs)) and not signs.is_meta:
                self._signed = self._own.or_named_by(signs).to(self.values.device)
            self._seen = weakref.ref(signs), version_of(signs)
        return self._signed

    @property
    def pattern(self) -> Pattern:
        """Where the entries are."""
        return (self._signed if torch.compiler.is_compiling() else self._current()).pattern

    @property
    def indices(self) -> Tensor:
        """A copy of the coordinates, `(sparse_dim, nnz)` in int64."""
        return self.pattern.indices

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor."""
        return wrap(self.pattern, self.values).shape

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        """Where the values are."""
        return self.values.device

    def forward(self) -> SparseTensor:
        """The tensor. Unless there is a mask, its values are `values` itself."""
        values, mask = member(self, "values"), member(self, "mask")
        return SparseTensor(self.pattern, values if mask is None else values * (mask != 0))

    @structural
    @torch.no_grad()
    def rewire(self, pattern: Pattern | SparseTensor, optimizer: torch.optim.Optimizer | None = None) -> Self:
        """Move to another pattern. Entries that stay keep their values and gradients, and new ones start at zero.

        `values` stays the same parameter, in the order of the new pattern. A position that loses some of its repeats
        keeps their sum.

        Args:
            pattern: Of the same shape and block size. Of a tensor, only the pattern counts.
            optimizer: Its state for each entry moves likewise, and the rest stays. L-BFGS forgets its history.

        Examples:
            >>> weight = sparsa.nn.SparseParameter(sparsa.diag([2.0, 3]))
            >>> weight.rewire(sparsa.Pattern([[0, 1], [1, 1]]))().to_dense().tolist()
            [[0.0, 0.0], [0.0, 3.0]]
        """
        old, values, new = self.pattern, self.values, pattern_of(pattern)
        if (new.shape, new.blocksize) != (old.shape, old.blocksize):
            raise ValueError(f"cannot rewire {old} to {new}: the shape and the block size must stay")
        if optimizer is not None:
            check_optimizer(optimizer, values)
        signed = Signed(new).to(old.device)
        moves = moves_between(old, signed.pattern)
        moved, grad = moves.carry_sums(self().values), None if values.grad is None else moves.carry(values.grad)
        mask = None if self.mask is None else _as_buffer(moves.carry_sums(self.mask, fill=1))
        if optimizer is not None:
            carry_state(optimizer, values, moves)
        values.grad = None
        _take_shape(values, moved.shape)
        values.data = moved  # not a write: a state dict that was taken earlier keeps the values of its own pattern
        torch.autograd.graph.increment_version(values)
        values.grad, self.mask = grad, mask
        self._hold(signed)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        signed = self._current()
        super()._apply(fn, recurse)
        if holds_constants(self):
            self.values = fn(self.values)
        self._hold(signed)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_seen": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_pattern" in state:  # pickled whole, in format version 1
            saved = {name: state["_buffers"].pop(name) for name in ("header", "indices")} | {"values": self.values}
            own = State(Signed(vars(self).pop("_pattern")), self.values, None)
            self._hold(checked_state(saved, own).signed)
            self.register_buffer("mask", None)
            self.register_state_dict_post_hook(_describe)

    @classmethod
    def __torch_function__(cls, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        """Serve modules that read a child's `weight`. That this exists keeps torch's fused transformer kernels away."""
        if function not in (functional.linear, functional.multi_head_attention_forward):
            raise TypeError(_CALL_IT)

        def tensor(argument: object) -> object:
            if not isinstance(argument, SparseParameter):
                return argument
            return argument() if function is functional.linear else argument().to_dense()

        return function(*map(tensor, args), **{name: tensor(value) for name, value in (kwargs or {}).items()})

    def __matmul__(self, other: object) -> NoReturn:
        raise TypeError(_CALL_IT)

    __rmatmul__ = __matmul__

    def extra_repr(self) -> str:
        return repr(self._signed.pattern)


def holds_constants(module: SparseParameter) -> bool:
    """Whether the values are integers or booleans in a plain attribute, of which torch knows nothing."""
    return "values" in vars(module) and not _is_inexact(module.values)


def _is_inexact(values: Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


@structural
def _as_buffer(mask: Tensor | None) -> Tensor | None:
    """Floats, which every average leaves zero or non-zero. Torch cannot average booleans, and truncates integers."""
    return None if mask is None else (mask != 0).to(torch.float16).contiguous()


def _describe(module: SparseParameter, state: dict[str, Any], prefix: str, _: object) -> None:
    """Complete a state dict."""
    signed = module._current()
    state[prefix + "header"], state[prefix + "positions"] = header_of(signed.pattern), positions_of(signed.pattern)
    if holds_constants(module):
        state[prefix + "values"] = module.values
    if module.mask is not None:
        state[prefix + "mask"] = module.mask != 0


def state_after_loading(module: SparseParameter, state: dict[str, Any], prefix: str) -> State:
    """What `module` would hold. Nothing is changed."""
    with contextlib.suppress(ValueError):  # a load is the mend for a checksum that names no pattern
        module._current()
    saved = {name: state[prefix + name] for name in KEYS if prefix + name in state}
    return checked_state(saved, State(module._signed, module.values, module.mask))


@contextlib.contextmanager
def all_or_nothing(module: torch.nn.Module, state: dict[str, Any], prefix: str, errors: list[str]) -> Iterator[None]:
    """Report a refusal as torch does. Torch goes on to load what it can, so give it the module's own state."""
    try:
        yield
    except Refused as refusal:
        errors.append(f"{refusal} (in {prefix.removesuffix('.') or type(module).__name__}).")
        for key in [key for key in state if key.startswith(prefix)]:
            del state[key]
        state.update(module.state_dict(prefix=prefix, keep_vars=True))


def _take_shape(values: Tensor, shape: torch.Size) -> None:
    """Make room in a parameter. It stays the same object, which optimizers hold."""
    if values.shape != shape:
        data = values.new_empty(shape)
        # Autograd remembers a parameter's shape until its dtype changes.
        values.data = data.new_empty(0, dtype=torch.float64 if data.dtype != torch.float64 else torch.float32)
        values.data = data


def _make_room(module: SparseParameter, state: dict[str, Any], prefix: str, *reports: Any) -> None:
    """Take the saved pattern once everything is known to fit, and leave torch to copy the values."""
    *_, missing, _, errors = reports
    with all_or_nothing(module, state, prefix, errors):
        signed, values, mask = state_after_loading(module, state, prefix)
        if signed is not module._signed or values.shape != module.values.shape:
            module.values.grad = None
        if not holds_constants(module):
            _take_shape(module.values, values.shape)
        elif values is not module.values:
            device = values.device if module.values.is_meta else module.device
            module.values = values.detach().to(device, module.dtype, copy=True, memory_format=torch.contiguous_format)
        module._hold(signed)
        if mask is not module.mask:
            module.mask = state[prefix + "mask"] = _as_buffer(mask)
    if state.pop(prefix + "indices", None) is not None:  # version 1
        state[prefix + "positions"] = state[prefix + "checksum"] = module.checksum
    for name in ("header", "positions", *["values"] * holds_constants(module)):
        if state.pop(prefix + name, None) is None:
            missing.append(prefix + name)
    if module.mask is None:
        state.pop(prefix + "mask", None)


def _refresh(module: SparseParameter, _: object) -> None:
    """Follow the values, which `assign=True` may have put on another device."""
    module._hold(module._signed)
    if module.mask is not None:
        module.mask = _as_buffer(module.mask.to(module.device))
