"""`python -m benchmarks.jobs.process JOB SCRIPT` runs one script, and prints its figures as a last line of JSON."""

import importlib
import json
import resource
import sys
import time
import warnings
from pathlib import Path

from benchmarks.mkl_on_amd import lift_vendor_check

sys.path.append(str(Path(__file__).parents[2] / "examples"))
warnings.simplefilter("ignore")
lift_vendor_check()  # before torch is imported
job = importlib.import_module(f"benchmarks.jobs.{sys.argv[1]}").JOB
data = job.load()
start = time.perf_counter()
result = job.scripts[sys.argv[2]](data)
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps({"seconds": round(seconds, 2), "peak_mb": round(peak * 1024 / 1e6), "result": float(f"{result:.4g}")}))
