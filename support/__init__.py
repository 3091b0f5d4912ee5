"""What a run needs and a reader can skip. This file has what comes first in a process.

It imports no torch, so that signals can be held back before that loads.
"""

import os
import signal
import sys

VERSION = "3.0.0"
PARENT = os.getppid()

# After `>&-`, the next file to be opened would get descriptor 1, and our output with it.
sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115


def hold_signals(hold: bool = True) -> None:
    """Keep requests to stop waiting or, with False, let them reach this thread again."""
    stops = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1
    signal.pthread_sigmask(signal.SIG_BLOCK if hold else signal.SIG_UNBLOCK, stops)
