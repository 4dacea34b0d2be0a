"""The methods by name."""

from sparsa.linalg.lu import lu
from sparsa.linalg.systems import Method

METHODS: dict[str, Method] = {
    "auto": lu,
    "lu": lu,
}
