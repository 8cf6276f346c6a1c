"""Every Python that the tests start runs this first. Collecting garbage would take a third of such a process's time.

Less collecting can only make a test of memory harder to pass.
"""

import atexit
import gc
import shutil
import sys

gc.set_threshold(50_000)
atexit.register(gc.freeze)
if not shutil.which("nvidia-smi"):  # a CUDA build of torch imports Triton, which would report the frozen objects
    sys.modules["triton"] = None
