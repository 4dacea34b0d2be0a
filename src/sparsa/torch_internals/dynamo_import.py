"""Runs sparsa's hooks when Dynamo is imported. Much of torch imports it, so nothing here may make that fail."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

_DYNAMO = "torch._dynamo"
_hooks: list[Callable[[], object]] = []
_failures: list[str] = []


def _run_hooks() -> None:
    while _hooks:
        try:
            _hooks.pop(0)()
        except Exception as error:
            _failures.append(repr(error))


class _Watcher(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands between `import` and Dynamo's loader. Importing Dynamo up front would cost a second, and import Triton."""

    is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _DYNAMO or self.is_searching or name in sys.modules:
            return None
        self.is_searching = True  # Python asks one finder at a time, under its import lock
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            self.loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self.loader  # type: ignore[union-attr]
        self.loader.exec_module(module)
        torch._dynamo = module  # `import` would set this only after the hooks, which use it
        _run_hooks()


_watcher = _Watcher()


def when_dynamo_loads(hook: Callable[[], object]) -> None:
    """Call `hook` before anything can be compiled. If it raises, so does `require_dynamo_hooks`."""
    _hooks.append(hook)
    if _DYNAMO in sys.modules:
        _run_hooks()
    elif _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def require_dynamo_hooks() -> None:
    """Refuse to be traced by a Dynamo that could not be prepared, as it might compute something else."""
    if torch.compiler.is_dynamo_compiling() and _failures:
        raise RuntimeError(
            f"sparsa cannot be compiled by torch {torch.__version__}, which refused a hook: {_failures[0]}; "
            "call it outside torch.compile, or upgrade sparsa"
        )
