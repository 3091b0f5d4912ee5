"""How a launch ends: whether the run has finished or stopped, and with which exit code."""

import signal
from typing import NamedTuple

from support.lock import may_restart
from support.rendezvous import has_launcher

RESTART = 75  # EX_TEMPFAIL. torchrun restarts only workers that have failed


class Stop(NamedTuple):
    """Why one rank has asked to stop, if it has."""

    launcher: str
    reason: str | None = None  # for people
    received: signal.Signals | None = None
    is_orphan: bool = False

    @property
    def is_taken_away(self) -> bool:
        """Whether this rank's node is being taken away, as a scheduler does with SIGTERM or SIGHUP.
        An orphaned rank counts too. SIGINT and SIGUSR1 stop the whole job instead."""
        return self.is_orphan or self.received in (signal.SIGTERM, signal.SIGHUP)


def should_restart(stops: list[Stop]) -> bool:
    """Whether some nodes are going, and the others should go on without them. They should not if
    one of their own ranks has a reason to stop. There is one Stop for each rank."""
    launchers = {stop.launcher for stop in stops}
    staying = {stop.launcher for stop in stops if not stop.is_taken_away}
    wants_to_stop = any(stop.reason for stop in stops if stop.launcher in staying)
    return may_restart() and 0 < len(staying) < len(launchers) and not wants_to_stop


def exit_code(stops: list[Stop]) -> int:
    """The exit code of a launch that is not restarted. A stop by signal N is no success, so the
    code is -N: the process then ends by that signal, and a shell's loop or a scheduler stops too.
    Under torchrun the code is 0, because torchrun would take an end by a signal for a crash and
    start the ranks again, and it has an exit code of its own."""
    signals = [stop.received for stop in stops if stop.received]
    return -signals[0] if signals and not has_launcher() else 0
