"""Names for the arguments that change their type on the way into a kernel, where a type checker cannot follow."""

from typing import Any, TypeAlias

Memory: TypeAlias = Any  # a tensor outside, and a pointer inside
Lanes: TypeAlias = Any  # a `Tile` outside, and a vector inside
Worker: TypeAlias = Any  # `WORKER` outside, and the number of the thread inside
