"""Keeps plans right across a device's streams, and in captured CUDA graphs."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def is_capturing() -> bool:
    """Whether work is being recorded in a CUDA graph. It has not run, so nothing that it builds may be kept."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _tensors(thing: object) -> Iterator[Tensor]:
    """The tensors in a nest of containers and of plans that keep further plans."""
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, (tuple, list, dict)):
        for part in thing.values() if isinstance(thing, dict) else thing:
            yield from _tensors(part)
    elif callable(getattr(thing, "kept", None)):
        yield from _tensors([part for name, part in vars(thing).items() if name != "account"])


class StreamOrder:
    """Makes each stream that reads some plans wait for the one that built them. The host never waits.

    A user orders the tensors that they pass between streams, but cannot know when a plan is built or freed.
    """

    def __init__(self, device: torch.device, plans: object) -> None:
        self.device, self.plans = device, plans
        self.builder = torch.cuda.current_stream(device)
        self.ready, self.readers = {self.builder}, {self.builder}

    def read(self) -> None:
        """Call it before queueing work that reads the plans."""
        stream = torch.cuda.current_stream(self.device)
        if stream not in self.ready and not is_capturing():  # a capture starts by waiting for the whole device
            stream.wait_stream(self.builder)
            self.ready.add(stream)
            self.readers.add(stream)

    def build(self) -> None:
        """Call it before queueing work that may add to them."""
        if (stream := torch.cuda.current_stream(self.device)) != self.builder or len(self.ready) > 1:
            self.read()
            if not is_capturing():
                self.builder, self.ready = stream, {stream}

    def reading(self, kernel: Callable[..., T]) -> Callable[..., T]:
        """`kernel`, after `read`."""

        def ordered(*operands: Tensor) -> T:
            self.read()
            return kernel(*operands)

        return ordered

    def __del__(self) -> None:
        if len(self.readers) > 1:  # the allocator would hand a plan's memory back to its builder at once
            for tensor in _tensors(self.plans):
                for stream in self.readers:
                    tensor.record_stream(stream)
