"""A thread that acts when the training thread cannot, because that is stuck, busy or left alone."""

import contextlib
import math
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

import parallel
import support
from checkpoint import Checkpointer, Emergency
from support import rendezvous
from support.errors import run_and_exit


def waits_for_a_peer(frame: FrameType) -> bool:
    """Whether a thread with this innermost frame waits for another rank. Every transfer is waited
    for in `Work.wait`, or in a function of torch.distributed, whose globals are its module's."""
    return frame.f_code is parallel.Work.wait.__code__ or frame.f_globals is vars(
        dist.distributed_c10d
    )


def why_late(frames: Iterable[FrameType]) -> str:
    """Why --timeout has passed, by where this rank stands."""
    if any(frame.f_code is Checkpointer.wait.__code__ for frame in frames):
        return "a save took longer than --timeout: the disk is slow, so raise that"
    return f"rank {rendezvous.from_launcher('RANK')} hangs, or a peer of it did not answer"


class Watchdog:
    SECOND_CTRL_C = 5.0  # seconds; one that comes sooner is a bounce, or torchrun repeating it
    JOINING = 20.0  # seconds for which a rank that is told to stop still waits for the others

    def __init__(self, emergency: Emergency, report_failure: Callable[[str], None]) -> None:
        # The launch sets these four as it goes.
        self.has_joined = False
        self.is_training = False
        self.is_saving = False  # the last save has begun, and Ctrl-C is not to cut it short
        self.timeout = math.inf

        self._emergency = emergency
        self._report_failure = report_failure
        self._was_born_an_orphan = rendezvous.was_born_an_orphan()
        self._first_signal_at = math.inf  # the times at which these came
        self._first_ctrl_c_at = math.inf
        self._place: tuple[int, int] | None = None  # where the training thread was seen, and
        self._since = math.inf  # since when it has stood there

        # A signal's handler has to wait for the training thread. But Python also writes the
        # signal's number into this pipe at once, as one byte.
        self._signal_pipe, wake_up = os.pipe()
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
        support.hold_signals(False)
        self._leave_if_hopeless()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def observe(self, *_: object) -> contextlib.AbstractContextManager:
        """For `Pipeline.observers`: count each pass as progress, which restarts the wait for
        --timeout."""
        self._place = None
        return contextlib.nullcontext()

    def check_launcher(self) -> bool:
        """Whether torchrun has died. If so, this also asks the run to save and stop."""
        is_adopted = rendezvous.has_launcher() and os.getppid() != support.PARENT
        has_died = is_adopted or self._was_born_an_orphan
        if has_died:
            self._emergency.declare("the launcher died")
        return has_died

    def _watch(self) -> None:
        """The thread's loop. It wakes when a signal comes, and otherwise four times a second."""
        while True:
            readable, _, _ = select.select([self._signal_pipe], [], [], 0.25)
            if readable:
                self._first_signal_at = min(self._first_signal_at, time.monotonic())
                signal_numbers = os.read(self._signal_pipe, 4096)  # one byte for each signal
                if signal.SIGINT in signal_numbers:
                    self._answer_ctrl_c(time.monotonic())
            self._leave_if_hopeless()
            self._check_progress(time.monotonic())

    def _leave_if_hopeless(self) -> None:
        """Exit if the launcher has died before training began, or if the ranks have not joined
        within `JOINING` seconds of a signal. Before the first step there is nothing to save."""
        is_abandoned = self.check_launcher() and not self.is_training
        stop_joining_at = self._first_signal_at + self.JOINING
        waits_in_vain = not self.has_joined and time.monotonic() > stop_joining_at
        if is_abandoned or waits_in_vain:
            os._exit(1)

    def _answer_ctrl_c(self, now: float) -> None:
        """Answer the first Ctrl-C with a message that a save is coming. Quit without saving on a
        Ctrl-C more than `SECOND_CTRL_C` seconds later, unless the last save has begun."""
        if now > self._first_ctrl_c_at + self.SECOND_CTRL_C and not self.is_saving:
            self._report_failure("Ctrl-C twice, without a save")
            # 130 is 128 + SIGINT, the shell's exit status for a Ctrl-C.
            os._exit(130)
        if self._first_ctrl_c_at == math.inf and rendezvous.from_launcher("LOCAL_RANK") == 0:
            with contextlib.suppress(OSError):
                os.write(2, b"\nfinishing the step to save it; Ctrl-C after 5 s quits at once\n")
        self._first_ctrl_c_at = min(self._first_ctrl_c_at, now)

    def _check_progress(self, now: float) -> None:
        """Report a training thread that has stood at one instruction for --timeout. NCCL's own
        time-out would abort from C++, with no report. torchrun blames the earliest failure, so a
        rank that may only be waiting for a peer allows 4 more seconds, in which the stuck peer can
        fail first."""
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        # `f_lasti` is the position of the frame's current bytecode instruction.
        place = id(frame), frame.f_lasti  # the frame itself would keep its tensors
        if place != self._place:
            self._place = place
            self._since = now
        # On a GPU a rank waits where it next reads a result, as it does for the experts' counts.
        may_be_waiting = waits_for_a_peer(frame) or frame.f_globals is vars(parallel)
        if now > self._since + self.timeout + (4 if may_be_waiting else 0):
            run_and_exit(lambda: self._give_up(frame))

    @record
    def _give_up(self, frame: FrameType) -> None:
        cause = why_late(each for each, _ in traceback.walk_stack(frame))
        stack = "".join(traceback.format_stack(frame))
        self._report_failure(cause)
        raise TimeoutError(f"{cause}. This rank is at\n{stack}")
