"""MkDocs hooks."""

import sparsa


def on_startup(**_: object) -> None:
    """These classes give `sparsa` as their module, for saved files. The reference must find where they are written."""
    sparsa.Pattern.__module__, sparsa.SparseTensor.__module__ = "sparsa.pattern", "sparsa.tensor"
