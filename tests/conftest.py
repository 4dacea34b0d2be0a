import contextlib
import importlib.metadata
import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparsa.kernels.backends import forced

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "agg")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # tests of threading set their own count

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("SPARSA_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def data():
    if not os.environ.get("SPARSA_DATA"):
        pytest.skip("set SPARSA_DATA to the folder of real graphs and matrices")
    return Path(os.environ["SPARSA_DATA"])


def _version(package):
    return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))


@pytest.fixture(params=["cpu", "gpu", "reference"])
def backend(request):
    """Each set of kernels. Triton's run on a GPU if there is one, and else in its interpreter."""
    if request.param == "gpu" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if (
        request.param == "gpu"
        and not torch.cuda.is_available()
        and _version("triton") < (3, 7)
        and _version("numpy") >= (2, 4)
    ):
        pytest.skip("the interpreter of Triton 3.6 needs NumPy 2.3")
    if request.param == "gpu" and torch.cuda.is_available():
        context = torch.device("cuda")
    else:
        context = contextlib.nullcontext() if request.param == "cpu" else forced(request.param)
    with context:
        yield request.param


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
