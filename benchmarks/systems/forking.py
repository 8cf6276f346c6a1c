"""Imports a system's script once, and runs it in a fresh fork for each line of arguments that it reads.

Importing takes longer than most timings, and a process that went on to the next workload would keep the last one's
memory. Each run's output ends with a line of `exit` and its status.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys

_MOST_SECONDS = 600


def serve(script: str) -> None:
    system = importlib.import_module(script)
    os.environ["BENCHMARK_ROOT"] = str(os.getpid())  # the imports' memory is partly counted here
    gc.freeze()  # or each fork's collector would copy every page
    for line in sys.stdin:
        name, rounds, cores, mode = line.split()
        if not (child := os.fork()):
            os.setpgid(0, 0)
            signal.alarm(_MOST_SECONDS)
            system.main(name, int(rounds), int(cores), mode)
            sys.stdout.flush()
            os._exit(0)  # unloading torch takes half a second
        try:
            _, status = os.waitpid(child, 0)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # what the run left behind
                os.killpg(child, signal.SIGKILL)
        print(f"\nexit {os.waitstatus_to_exitcode(status)}", flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
