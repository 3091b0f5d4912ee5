"""A thread that acts when the training thread cannot: it is stuck, busy or left alone."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from types import FrameType
from typing import NoReturn

from torch.distributed.elastic.multiprocessing.errors import record

from checkpoint import Emergency, TrainState
from support.runtime import signals
from support.runtime.run_folder import Status

_TICK = 0.25  # seconds between looks
_SECOND_CTRL_C = 5.0  # one that comes sooner is a bounce, or torchrun repeating the first
_RARELY = 30.0  # seconds between looks at status.json, in a long silence
_JOINING = 15.0  # seconds that a rank which was told to stop goes on waiting for the others
# Where a rank stands when it waits for others, and is probably not the one at fault.
_WAITING = ("parallel.py", "checkpoint.py", "metrics.py", "distributed_c10d.py")


class Watchdog:
    def __init__(self, emergency: Emergency, status: Status) -> None:
        self._emergency, self._status = emergency, status
        self.timeout = float("inf")  # --timeout
        self.enforce_timeout = False  # NCCL's own ends in an abort from C++, with no report
        self.state = TrainState()
        self.joining_since: float | None = None
        self.saving = False  # the last save has begun, and Ctrl-C is not to cut it short
        self.failing = False  # the training thread is reporting an error of its own

        self._under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self._beat = self._looked = self._moved = time.monotonic()
        self._place: tuple[float, ...] = ()
        self._signalled = False
        self._first_ctrl_c: float | None = None
        # Python's handlers wait for the training thread. A byte comes through this pipe at once.
        self._signals, wake_up = os.pipe()
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def observe(self, what: object, batch: object) -> contextlib.AbstractContextManager:
        """For `Pipeline.observers`: each step and each batch of an evaluation is a sign of life."""
        if what == "data":
            self._beat = time.monotonic()
        return contextlib.nullcontext()

    def _watch(self) -> None:
        signals.release_signals()  # for this thread, so that the training thread can block them
        while not self.failing:
            if select.select([self._signals], [], [], _TICK)[0]:
                self._signalled = True
                if signal.SIGINT in os.read(self._signals, 4096):
                    self._answer_ctrl_c()
            if self._under_torchrun:
                self._check_launcher()
                self._check_peers()
                self._check_progress()

    def _answer_ctrl_c(self) -> None:
        now = time.monotonic()
        if self._first_ctrl_c is None:
            self._first_ctrl_c = now
            _say(
                "stopping: the step will be finished and saved. To quit without saving, press "
                f"Ctrl-C again after {_SECOND_CTRL_C:.0f} s, or Ctrl-\\ at any time"
            )
        elif now > self._first_ctrl_c + _SECOND_CTRL_C and not self.saving:
            _say("quitting; the next launch goes on from the last checkpoint")
            self._status.report("failed", self.state.step, error="Ctrl-C twice, without a save")
            os._exit(130)

    def _check_launcher(self) -> None:
        if os.getppid() != signals.PARENT:
            self._emergency.declare("the launcher died")
            if self._status.folder is None:  # nothing to save, and no launcher to join through
                os._exit(1)
        if (since := self.joining_since) is not None:
            # A launcher that died before we could note our parent shows only by its closed store.
            waited = time.monotonic() - since
            if (waited > 2 and _store_is_gone()) or (waited > _JOINING and self._signalled):
                os._exit(1)

    def _check_peers(self) -> None:
        """A peer that gives up says so in status.json. The file system is shared by all ranks, so
        look there only with a reason: a signal, or silence for as long as a peer would wait."""
        now = time.monotonic()
        suspicious = self._signalled or now > self._beat + self.timeout - 1
        if suspicious or now > max(self._beat, self._looked) + _RARELY:
            self._looked = now
            if self._status.launch_has_failed():
                self._exit_stuck()

    def _check_progress(self) -> None:
        if not self.enforce_timeout:
            return
        frame = _training_frame()
        place = self._beat, id(frame), frame.f_lasti  # the frame itself would keep its tensors
        if place != self._place:
            self._place, self._moved = place, time.monotonic()
        elif time.monotonic() > self._moved + self.timeout:
            rank = int(os.environ.get("RANK", 0))
            error = (
                f"TimeoutError: this rank or a peer did not answer for --timeout {self.timeout:g} s"
            )
            self._status.report("failed", self.state.step, rank=rank, error=error)
            self._exit_stuck()

    def _exit_stuck(self) -> None:
        """torchrun blames the earliest failure, so a rank that only waits lets the culprit go
        first. One that is about to report an error of its own is left to do that."""
        time.sleep(2.5 if _training_frame().f_code.co_filename.endswith(_WAITING) else 0.75)
        if not self.failing:
            _report_and_exit("".join(traceback.format_stack(_training_frame())))


def _training_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def _store_is_gone() -> bool:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return False  # rank 0 will open it
    try:
        socket.create_connection(
            (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 5
        ).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _say(text: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        with contextlib.suppress(OSError):
            os.write(2, f"\n{text}\n".encode())


def _report_and_exit(stack: str) -> NoReturn:
    message = f"rank {os.environ.get('RANK', 0)} is stuck at\n{stack}"

    @record
    def report() -> None:
        raise TimeoutError(message)

    with contextlib.suppress(TimeoutError):
        report()
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
    os._exit(1)
