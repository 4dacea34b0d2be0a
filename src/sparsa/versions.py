"""The versions of what sparsa stores."""

from typing import Any

FORMAT_VERSION = 1


def saved_fields(state: Any, *names: str) -> list[Any]:
    """The fields of a saved object, once its version is checked."""
    version = state.get("version") if isinstance(state, dict) else None
    if not isinstance(version, int) or version != FORMAT_VERSION:
        raise ValueError(
            f"saved in format version {version}, but this sparsa reads version {FORMAT_VERSION}: upgrade it"
        )
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"the saved sparse tensor is damaged: it has no {missing[0]!r}")
    return [state[name] for name in names]
