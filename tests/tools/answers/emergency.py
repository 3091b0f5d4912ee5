import math
import signal

import torch


class Ranks:
    def vote(self, *answers):
        return [bool(self.sum(torch.tensor([int(answer)]))) for answer in answers]


class Emergency:
    def __init__(self):
        self.reason, self.deadline = None, math.inf
        signal.signal(signal.SIGTERM, self.handle)

    def handle(self, number, frame):
        self.declare("SIGTERM")

    def declare(self, reason):
        if self.reason is None:
            self.reason = reason


class Checkpointer:
    def emergency_save(self, state, *contents):
        self.wait()
        if self.saved_step == state.step:
            return
        self.save(state, *contents)
        if (error := self.wait()) is not None:
            raise error
