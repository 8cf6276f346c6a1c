"""Runs a program until standard input closes, as it does when the parent ends in any way. It imports no fedweave."""

import os
import signal
import subprocess
import sys
import threading

_LAST_SECONDS = 10


def _stop_at_end_of_input(program: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)
    program.terminate()
    threading.Event().wait(_LAST_SECONDS)
    program.kill()


if __name__ == "__main__":
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    threading.Thread(target=_stop_at_end_of_input, args=[child], daemon=True).start()
    sys.exit(child.wait())
