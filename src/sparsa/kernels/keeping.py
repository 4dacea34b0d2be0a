"""What is kept between calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Keeper:
    """Keeps what is derived from it."""

    def __init__(self) -> None:
        self._kept: dict[tuple, Any] = {}

    def kept(self, build: Callable[..., T], *arguments: Any) -> T:
        """`build(self, *arguments)`, computed once."""
        key = (build, *arguments)
        try:
            return self._kept[key]
        except KeyError:
            pass
        return self._kept.setdefault(key, build(self, *arguments))

    def kept_with(self, others: tuple[Keeper, ...], build: Callable[..., T], *arguments: Any) -> T:
        """`build(self, *others, *arguments)`, kept for as long as all of `others` live, without keeping them alive."""
        keeper = self
        for other in others:
            pairs = keeper.kept(_pairs)
            keeper = pairs.get(other) or pairs.setdefault(other, Keeper())
        key = (build, *arguments)
        if key not in keeper._kept:
            keeper._kept[key] = build(self, *others, *arguments)
        return keeper._kept[key]


def _pairs(_: Keeper) -> weakref.WeakKeyDictionary[Keeper, Keeper]:
    return weakref.WeakKeyDictionary()
