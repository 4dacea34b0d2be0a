"""What PyG's commonest aggregations will ask for, so that one pass over the edges can answer."""

from torch.nn import Module
from torch_geometric.nn import aggr

from sparsa.torch_internals.modules import has_hooks

_PLAIN: dict[type, str] = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_COMBINING = (aggr.MultiAggregation, aggr.DegreeScalerAggregation, aggr.StdAggregation)


def plain_reduction(module: Module) -> str | None:
    """The reduction that is all that `module` does."""
    return None if has_hooks(module) else _PLAIN.get(type(module))


def reductions_in(module: Module) -> list[str]:
    """The scatters of its messages that `module` is sure to make, where "squares" is the sum of their squares."""
    if has_hooks(module):
        return []
    if (reduction := _PLAIN.get(type(module))) is not None:
        return ["sum" if reduction == "mean" else reduction]
    if type(module) is aggr.VarAggregation:
        return ["sum"] if module.semi_grad else ["sum", "squares"]
    if type(module) in _COMBINING:
        parts = module.aggrs if isinstance(module, aggr.MultiAggregation) else module.children()
        found = [reductions_in(part) for part in parts]
        return sorted({name for names in found for name in names}) if all(found) else []
    return []
