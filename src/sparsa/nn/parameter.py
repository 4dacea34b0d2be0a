"""A trainable sparse tensor."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsa.entries import check_sparse, checked_values
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import assert_in_graph, structural, unwrapped, version_of
from sparsa.versions import FORMAT_VERSION, saved_fields


def _header(pattern: Pattern) -> Tensor:
    return torch.tensor([FORMAT_VERSION, *(pattern.blocksize or (0, 0)), *pattern.shape], device=pattern.device)


@structural
def _described(header: Tensor, indices: Tensor) -> Pattern:
    version, *numbers = unwrapped(header).flatten().tolist() or [None]
    saved_fields({"version": version})
    return Pattern(indices, numbers[2:], numbers[:2] if any(numbers[:2]) else None)


def take_shape(tensor: Tensor, shape: torch.Size) -> None:
    """Make room in a parameter or buffer for a loaded value. It stays the same object, which optimizers hold."""
    if tensor.shape != shape:
        data = tensor.new_empty(shape)
        # Autograd remembers a parameter's shape until its dtype changes.
        tensor.data = data.new_empty(0, dtype=torch.float64 if data.dtype != torch.float64 else torch.float32)
        tensor.data, tensor.grad = data, None


class SparseParameter(torch.nn.Module):
    """A sparse tensor whose values are trained. Call the module to get the tensor.

    `values` is an ordinary parameter, so any optimizer works. The state dict holds the pattern too, and loading one
    with another pattern replaces it.
    """

    indices: Tensor
    header: Tensor  # the format version, the block size or zeros, and the sparse shape

    def __init__(self, A: SparseTensor, requires_grad: bool = True) -> None:
        super().__init__()
        check_sparse(A)
        self.values = torch.nn.Parameter(A.values.detach().clone(memory_format=torch.contiguous_format), requires_grad)
        self.register_buffer("indices", A.indices)
        self.register_buffer("header", _header(A.pattern))
        self._pattern, self._seen = A.pattern, self._state()
        self.register_load_state_dict_pre_hook(_make_room)
        self.register_load_state_dict_post_hook(_refresh)

    def _state(self) -> tuple:
        return tuple((buffer.device, id(buffer), version_of(buffer)) for buffer in (self.indices, self.header))

    @property
    def pattern(self) -> Pattern:
        """Where the entries are. It follows the buffers, which DDP and `load_state_dict` write to."""
        if torch.compiler.is_compiling():
            assert_in_graph(
                (self.indices == self._pattern.columns()).all(),
                "indices changed: call the module once outside torch.compile",
            )
        elif self._seen != self._state():
            self._follow_buffers()
        return self._pattern

    def _follow_buffers(self) -> None:
        pattern = _described(self.header, self.indices)
        self._pattern, self._seen = self._pattern if pattern == self._pattern else pattern, self._state()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        if self.indices.device != self._pattern.device and not self.indices.is_meta:
            self._follow_buffers()
        return self

    def forward(self) -> SparseTensor:
        """The tensor, with `values` as its values."""
        return SparseTensor(self.pattern, self.values)

    def __matmul__(self, other: Any) -> NoReturn:
        raise TypeError("a SparseParameter is a module: call it to get its tensor, as in weight() @ x")

    __rmatmul__ = __matmul__

    def extra_repr(self) -> str:
        return repr(self._pattern)


def _make_room(module: SparseParameter, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Validate before anything is overwritten."""
    header, indices, values = (
        state.get(prefix + name, getattr(module, name)) for name in ("header", "indices", "values")
    )
    checked_values(_described(header, indices.to(values.device)), values)
    for own, loaded in ((module.header, header), (module.indices, indices), (module.values, values)):
        take_shape(own, loaded.shape)


def _refresh(module: SparseParameter, _: Any) -> None:
    module._follow_buffers()
