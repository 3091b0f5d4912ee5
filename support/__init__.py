"""What a run needs and a reader can skip. This file has how a process begins and ends.

It imports no torch, so that signals can be held back before that loads.
"""

import os
import signal
import sys

VERSION = "2.0.0"
PARENT = os.getppid()

# After `>&-`, the next file to be opened would get descriptor 1, and our output with it.
for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
    setattr(sys, name, getattr(sys, name) or open(os.devnull, mode))  # noqa: SIM115


def hold_signals(hold: bool = True) -> None:
    """Keep requests to stop waiting or, with False, let them reach this thread again."""
    stops = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1
    signal.pthread_sigmask(signal.SIG_BLOCK if hold else signal.SIG_UNBLOCK, stops)
