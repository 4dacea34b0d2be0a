"""Runs sparsa's hooks when Dynamo is imported."""

import importlib.abc
import sys
from collections.abc import Callable
from typing import Any


class _DynamoWatcher(importlib.abc.MetaPathFinder):
    """Runs callbacks once Dynamo is imported. Importing it up front would cost a second, and import Triton."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[], Any]] = []

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch._dynamo":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)))
        execute = spec.loader.exec_module

        def execute_then_call_back(module: Any) -> None:
            execute(module)
            sys.modules["torch"]._dynamo = module  # type: ignore[attr-defined]
            while self.callbacks:
                self.callbacks.pop(0)()

        spec.loader.exec_module = execute_then_call_back
        return spec


_watcher = _DynamoWatcher()


def when_dynamo_loads(callback: Callable[[], Any]) -> None:
    """Call `callback` before anything can be compiled."""
    if "torch._dynamo" in sys.modules:
        callback()
        return
    _watcher.callbacks.append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
