"""`python -m benchmarks [PATTERN]` runs the rows whose name or group matches."""

import os
import sys
from pathlib import Path

from benchmarks.mkl_on_amd import lift_vendor_check

os.environ.setdefault("MKL_THREADING_LAYER", "GNU")  # torch's pool; a second one would fight it for the cores
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")  # 2²² cycles, or SciPy's threads spin through our next turn
sys.path.append(str(Path(__file__).parent.parent / "examples"))
if not lift_vendor_check():
    print("There is no `cc`, so MKL and torch may use slow kernels on an AMD processor. Do not publish these figures.")

from benchmarks.command import main  # imports torch, so it comes last

sys.exit(main())
