"""The versions of what sparsa stores. Every earlier version keeps loading."""

from typing import Any

FORMAT_VERSION = 1  # of pickles, the notes in files, and sharded checkpoints
STATE_DICT_VERSION = 2  # of the modules in `sparsa.nn`


def check_version(version: object, newest: int) -> None:
    """Refuse what a later release saved."""
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ValueError(f"saved in format version {version}, but this sparsa reads up to version {newest}: upgrade it")


def saved_fields(state: Any, *names: str) -> list[Any]:
    """The fields of a saved object, once its version is checked."""
    check_version(state.get("version") if isinstance(state, dict) else None, FORMAT_VERSION)
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"the saved sparse tensor is damaged: it has no {missing[0]!r}")
    return [state[name] for name in names]
