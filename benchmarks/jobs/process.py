"""Runs the script and the data that are pickled on standard input, and prints its figures as a last line of JSON.

pyg-lib's environment runs this too, so it never imports sparsa.
"""

import importlib
import json
import pickle
import re
import sys
import time
import warnings
from pathlib import Path

from benchmarks.mkl_on_amd import lift_vendor_check

sys.path.append(str(Path(__file__).parents[2] / "examples"))
warnings.simplefilter("ignore")
lift_vendor_check()  # before torch is imported
torch = importlib.import_module("torch")
importlib.import_module("torch._dynamo")  # an optimizer would take a second for this, but not where PyG is imported
script, data = pickle.load(sys.stdin.buffer)
torch.manual_seed(0)
Path("/proc/self/clear_refs").write_text("5")  # unpickling held the data twice
start = time.perf_counter()
result = script(data)
seconds, kilobytes = time.perf_counter() - start, re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
print(json.dumps({"seconds": round(seconds, 2), "peak_mb": round(int(kilobytes[0]) / 977), "result": round(result, 5)}))
