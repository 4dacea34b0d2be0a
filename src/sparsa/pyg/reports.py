"""What became of each layer in its last forward pass."""

from typing import Literal, NamedTuple

State = Literal["fused", "partly fused", "not fused", "not run", "not accelerated"]


class LayerReport(NamedTuple):
    """A layer's class name, its `state`, and the `reasons` why it was not wholly fused.

    Examples:
        >>> str(sparsa.pyg.LayerReport(layer="GCNConv", state="fused"))
        'GCNConv: fused'
    """

    layer: str
    state: State
    reasons: tuple[str, ...] = ()

    @property
    def fused(self) -> bool:
        """Whether no message was ever stored."""
        return self.state == "fused"

    def __str__(self) -> str:
        return f"{self.layer}: {self.state}" + (f" ({'; '.join(self.reasons)})" if self.reasons else "")


class Report(dict[str, LayerReport]):
    """Each message-passing layer by its name in the model. It prints as a line for each."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        lines = [f"{name:{width}} {layer}".lstrip() for name, layer in self.items()]
        return "\n".join(lines) or "no MessagePassing layers"


class Outcome:
    """Gathers a layer's report over the calls of `propagate` in one forward pass."""

    def __init__(self) -> None:
        self.is_helped = False
        self.reasons: dict[str, None] = {}  # an ordered set

    def add(self, is_helped: bool, *reasons: str) -> None:
        self.is_helped = self.is_helped or is_helped
        self.reasons.update(dict.fromkeys(reasons))

    def of(self, layer: str) -> LayerReport:
        if not self.is_helped:
            return LayerReport(layer, "not fused", tuple(self.reasons) or ("it did not call propagate",))
        return LayerReport(layer, "partly fused" if self.reasons else "fused", tuple(self.reasons))
