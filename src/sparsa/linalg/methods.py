"""The methods by name."""

from sparsa.linalg.automatic import auto
from sparsa.linalg.cholesky import cholesky
from sparsa.linalg.iterative import bicgstab, cg, gmres, minres
from sparsa.linalg.lu import lu
from sparsa.linalg.systems import Method

METHODS: dict[str, Method] = {
    "auto": auto,
    "cholesky": cholesky,
    "lu": lu,
    "cg": cg,
    "minres": minres,
    "bicgstab": bicgstab,
    "gmres": gmres,
}
