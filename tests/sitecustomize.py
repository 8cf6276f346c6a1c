"""Every Python that the tests start runs this first. Collecting garbage would take a third of such a process's time.

Less collecting can only make a test of memory harder to pass.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
