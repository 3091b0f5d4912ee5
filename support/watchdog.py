"""watchdog."""

import contextlib
import math
import os
import select
import signal
import sys
import threading
import time
import traceback

from torch.distributed.elastic.multiprocessing.errors import record

import support
from checkpoint import Emergency, TrainState
from support import rendezvous, run_folder


class Watchdog:
    """A thread that acts when the training thread cannot: it is stuck, busy or left alone."""

    SECOND_CTRL_C = 5.0  # seconds; one that comes sooner is a bounce, or torchrun repeating it

    def __init__(self, emergency: Emergency) -> None:
        self.emergency, self.folder, self.state = emergency, run_folder.RunFolder(), TrainState()
        self.timeout = math.inf  # --timeout, while the ranks train
        self.saving = False  # the last save has begun, and Ctrl-C is not to cut it short
        self._moved, self._place, self._first_ctrl_c = math.inf, object(), math.inf
        # Python's handlers wait for the training thread. A byte comes through this pipe at once.
        self._signals, wake_up = os.pipe()
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
        support.hold_signals(False)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def observe(self, *_: object) -> contextlib.AbstractContextManager:
        """For `Pipeline.observers`: each pass is a sign of life."""
        self._place = None
        return contextlib.nullcontext()

    def _watch(self) -> None:
        while True:
            is_signalled = select.select([self._signals], [], [], 0.25)[0]
            if is_signalled and signal.SIGINT in os.read(self._signals, 4096):
                self._answer_ctrl_c(time.monotonic())
            if self.check_launcher() and not self.folder.is_open:
                os._exit(1)  # there is nothing to save, and no launcher to join through
            self._check_progress(time.monotonic())

    def _answer_ctrl_c(self, now: float) -> None:
        if now > self._first_ctrl_c + self.SECOND_CTRL_C and not self.saving:
            self.folder.report("failed", self.state.step, error="Ctrl-C twice, without a save")
            os._exit(130)
        if self._first_ctrl_c == math.inf and rendezvous.from_launcher("LOCAL_RANK") == 0:
            with contextlib.suppress(OSError):
                os.write(2, b"\nfinishing the step to save it; Ctrl-C after 5 s quits at once\n")
        self._first_ctrl_c = min(self._first_ctrl_c, now)

    def check_launcher(self) -> bool:
        if has_died := "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != support.PARENT:
            self.emergency.declare("the launcher died")
        return has_died

    def _check_progress(self, now: float) -> None:
        """Report a training thread that has stood at one instruction for --timeout. NCCL's own
        time-out would abort from C++, with no report. torchrun blames the earliest failure, so a
        rank that only waits for another lets that one go first."""
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        place = id(frame), frame.f_lasti  # the frame itself would keep its tensors
        self._place, self._moved = place, self._moved if place == self._place else now
        is_waiting = frame.f_code.co_filename.endswith(("parallel.py", "distributed_c10d.py"))
        if now > self._moved + self.timeout + 4 * is_waiting:
            support.errors.run_and_exit(
                lambda: self._give_up("".join(traceback.format_stack(frame)))
            )

    @record
    def _give_up(self, stack: str) -> None:
        self.folder.report_failure(self.state.step, error := _lateness(stack))
        raise TimeoutError(f"{error}. This rank is at\n{stack}")


def _lateness(stack: str) -> str:
    """Why --timeout has passed, by where this rank stands."""
    if "_writing.result()" in stack:
        return "a save took longer than --timeout: the disk is slow, so raise that"
    return f"rank {rendezvous.from_launcher('RANK')} hangs, or a peer of it did not answer"
