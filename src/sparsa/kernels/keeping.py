"""What is kept between calls, and for how long.

A `Keeper` holds its own few plans for as long as it lives, and a bounded number of prepared calls. Everything else
that is derived lives in one cache, within a budget in bytes.
"""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from sparsa.kernels.streams import is_capturing

T = TypeVar("T")

DEFAULT_BUDGET = 512 << 20
MOST_CALLS = 64  # prepared calls on one pattern
MOST_VARIANTS = 8  # of one call, for operands of other shapes, strides or types
_OBJECT_BYTES = 2048  # a generous allowance for the Python objects around a plan or a call
_WEIGHTLESS = frozenset([int, bool, str, type(None)])


class Keeper:
    """Keeps what is derived from it."""

    account: _Entry | None = None  # what its growth is charged to, if the cache holds it

    def __init__(self) -> None:
        self._kept: dict[tuple, Any] = {}

    def kept(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """`build(self, *arguments)`, computed once. The arguments must have few possible values."""
        key = (build, *arguments)
        if key not in self._kept:
            if is_capturing():
                return build(self, *arguments)
            self._kept.setdefault(key, plan := build(self, *arguments))
            if self.account is not None and type(plan) not in _WEIGHTLESS:
                cache.charge(self.account, plan)
        return self._kept[key]

    def fact(self, name: Hashable, find: Callable[[], T]) -> T:
        """A number or a truth value, found once."""
        return self._kept[name,] if (name,) in self._kept else self._kept.setdefault((name,), find())

    def know(self, plan: object, build: Callable, *arguments: Hashable) -> None:
        """Take `plan` as `kept(build, *arguments)`."""
        self._kept[(build, *arguments)] = plan


class Result:
    """A derived thing that users can hold. While one does, the cache finds it through a weak reference."""


class _Entry:
    """A cached value. If it is a `Result`, or a tuple that starts with one, the rest must not refer to that."""

    def __init__(self, key: Hashable, owners: Sequence[object], value: Any) -> None:
        self.key, self.size, self.storages = key, 0, set[int]()
        self.is_tuple = type(value) is tuple
        first = value[0] if self.is_tuple and value else value
        forget = partial(cache.forget, key)
        self.watches = [weakref.ref(owner, forget) for owner in owners]
        self.result = weakref.ref(first, forget) if isinstance(first, Result) else None
        self.rest = value[1:] if self.is_tuple and self.result else None
        self.held: tuple | None = (value,)

    def recover(self) -> tuple | None:
        """The value in a tuple of one, if it still exists."""
        held, rest, result = self.held, self.rest, self.result and self.result()
        if held is not None or result is None or (self.is_tuple and rest is None):
            return held
        return (result if rest is None else (result, *rest),)

    def weigh(self, thing: object) -> int:
        """The bytes in `thing` that are not yet counted. The keepers in it charge their growth here from now on."""
        size, things, storages = _OBJECT_BYTES, [thing], self.storages
        for thing in things:
            if type(thing) in _WEIGHTLESS:
                continue
            if isinstance(thing, (tuple, list)):
                things += thing
            elif isinstance(thing, Tensor):
                if id(storage := thing.untyped_storage()) not in storages:
                    storages.add(id(storage))
                    size += storage.nbytes()
                things += thing.__dict__.values()
            elif isinstance(thing, dict):
                things += thing.values()
            elif isinstance(thing, Result):
                things += vars(thing).values()
            elif isinstance(thing, Keeper) and thing.account is None:
                things += vars(thing).values()
                thing.account, size = self, size + _OBJECT_BYTES
        return size


class _Cache:
    """Derived values, of which the least recently used go first. One is forgotten when any of its owners dies.

    Weak references call back at any moment and on any thread, and one death may bring a long chain of others. So
    changes wait in a queue, which whoever gets the lock works off; nothing blocks or recurses.
    """

    def __init__(self) -> None:
        self.budget, self.size = DEFAULT_BUDGET, 0
        self._entries: dict[Hashable, _Entry] = {}
        self._recent: OrderedDict[_Entry, None] = OrderedDict()
        self._changes: deque[Callable[[], None]] = deque()
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, owners: Sequence[object], key: Hashable, build: Callable[..., T], *arguments: object) -> T:
        """`build(*arguments)`, which depends on `owners` and `key` alone, and must not refer to the owners."""
        key = (key, *map(id, owners))
        if (entry := self._entries.get(key)) and (held := entry.held or entry.recover()):
            try:
                self._recent.move_to_end(entry)
            except KeyError:
                self._change(self._admit, entry, held)
            return held[0]
        value = build(*arguments)
        if is_capturing():
            return value
        entry = _Entry(key, owners, value)
        entry.size = entry.weigh(value)
        if self._entries.setdefault(key, entry) is entry:
            self._change(self._admit, entry, entry.held)
        else:
            self._change(self._release, entry)
        return value

    def charge(self, entry: _Entry, plan: object) -> None:
        """Count a plan that something in `entry` has come to keep."""
        self._change(self._grow, entry, entry.weigh(plan))

    def forget(self, key: Hashable, _: object = None) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._change(self._release, entry)

    def clear(self) -> None:
        for key in list(self._entries):
            self.forget(key)

    def set_budget(self, size: int) -> None:
        self._change(setattr, self, "budget", size)

    def _change(self, change: Callable[..., None], *arguments: object) -> None:
        self._changes.append(partial(change, *arguments))
        while self._changes and self._lock.acquire(blocking=False):
            try:
                while self._changes:
                    self._changes.popleft()()
                    while self.size > self.budget:
                        self._evict(self._recent.popitem(last=False)[0])
            finally:
                self._lock.release()

    def _admit(self, entry: _Entry, held: tuple) -> None:
        if self._entries.get(entry.key) is entry and entry not in self._recent:
            entry.held, self._recent[entry] = held, None
            self.size += entry.size
            self._grow(entry, 0)

    def _grow(self, entry: _Entry, size: int) -> None:
        entry.size += size
        if entry in self._recent:
            self.size += size
            if entry.size > self.budget:  # it would push out all the others, and then itself
                self._evict(entry)

    def _evict(self, entry: _Entry) -> None:
        self._recent.pop(entry, None)
        self.size -= entry.size
        entry.held = None
        if entry.result is None and self._entries.get(entry.key) is entry:
            self.forget(entry.key)

    def _release(self, entry: _Entry) -> None:
        entry.watches, entry.result, entry.rest = [], None, None
        if entry in self._recent:
            self._evict(entry)
        entry.held = None


cache = _Cache()
if os.name == "posix":  # the thread that held the lock does not exist in a forked child
    os.register_at_fork(after_in_child=cache.renew_lock)


def remember(keeper: Keeper, calls: dict[Any, T], key: Hashable, call: T) -> T:
    """Put a prepared call in a table that `keeper` holds, in the place of the oldest if that is full."""
    if is_capturing():
        return call
    if len(calls) >= MOST_CALLS and key not in calls:
        calls.pop(next(iter(calls.copy()), None), None)
    elif keeper.account is not None and key not in calls:
        cache.charge(keeper.account, None)
    calls[key] = call
    return call


def set_cache_budget(bytes: int) -> int:
    """Limit the memory that derived patterns take once no one else holds them, and return the old limit.

    The pattern of a sum, a product or a triangle is kept so that a loop finds it again. The least recently used go
    first; the plans that they keep count too. No result depends on the budget.

    Args:
        bytes: The limit, for all devices together. It starts at 512 MiB.

    Examples:
        >>> old = sparsa.set_cache_budget(2**30)
        >>> sparsa.set_cache_budget(old)
        1073741824
    """
    try:
        size = operator.index(bytes)
    except TypeError:
        raise TypeError(f"the budget must be a whole number of bytes, not {bytes!r}") from None
    if size < 0:
        raise ValueError(f"the budget must be at least 0 bytes, not {size}")
    old = cache.budget
    cache.set_budget(size)
    return old


def clear_cache() -> None:
    """Drop every derived pattern that is kept. A live pattern keeps its own row pointers; no result changes.

    Examples:
        >>> sparsa.clear_cache()
    """
    cache.clear()
