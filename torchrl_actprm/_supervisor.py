"""A script that runs the command in its arguments, and leaves none of that command's processes.

It ends them when the command exits, or when its own stdin closes, as it does if the trainer dies.
It must lead a process group. It imports nothing of this package, and so starts quickly.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_GRACE_SECONDS = 2
_PR_SET_CHILD_SUBREAPER = 36
SUPERVISED = (sys.executable, "-P", __file__)  # What to put before a command.


def _interrupt_when_told(program: subprocess.Popen[bytes]) -> None:
    """As Ctrl-C does, so that the program can clean up."""
    with open(0, "rb", buffering=0) as orders:
        orders.read(1)
    program.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        program.wait(_GRACE_SECONDS)
    program.kill()


def main() -> None:
    if sys.platform == "linux":  # Orphans, even daemons, then become children of this process.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's is ignored.
    program = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    threading.Thread(target=_interrupt_when_told, args=[program], daemon=True).start()
    status = program.wait()
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=_GRACE_SECONDS)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)  # On other systems, orphans are found only by their group.
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
