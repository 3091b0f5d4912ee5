"""What has to happen before torch is imported."""

import os
import signal
import sys

PARENT = os.getppid()
STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]


def hold_signals() -> None:
    """Keep requests to stop waiting, until `release_signals`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _replace_closed_streams() -> None:
    """After `>&-`, the next file to be opened would get descriptor 1, and our output with it."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


_replace_closed_streams()
