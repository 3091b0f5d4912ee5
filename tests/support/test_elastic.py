"""An elastic job goes on without a node, and takes it in again. test_e2e.py has a warned node."""

import json
import os
import signal
import time

import pytest

from harness import (
    MOE,
    assert_same_run,
    calm,
    contents,
    free_port,
    quick,
    start,
    status,
    steps_logged,
    torchrun,
    wait_until,
)
from support.ending import Stop, should_restart

TERM, INT, USR1 = ((x.name, x) for x in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1))
ORPHAN, LIMIT = ("the launcher died", None, True), ("--time-limit",)


@quick
@pytest.mark.parametrize(
    ("reasons", "restart"),
    [
        ([None, None, TERM, TERM], True),
        ([ORPHAN, ORPHAN, None, None], True),
        ([TERM, TERM, TERM, TERM], False),  # the whole job
        ([None, None, None, TERM], False),  # a user's `kill` of one rank
        ([None, None, INT, INT], False),
        ([USR1, USR1, None, None], False),
        ([LIMIT, None, TERM, TERM], False),
        ([None] * 4, False),  # --stop-after
    ],
)
def test_only_the_loss_of_some_nodes_asks_for_a_restart(monkeypatch, reasons, restart):
    for allowed in 3, 0:
        monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", str(allowed))
        stops = [Stop(node, *its or ()) for node, its in zip("aabb", reasons, strict=True)]
        assert should_restart(stops) == (restart and allowed > 0)


def test_a_node_is_lost_even_if_only_one_of_its_ranks_has_noticed_the_launchers_death(out):
    patch = """
        os.environ["TORCHELASTIC_MAX_RESTARTS"] = "3"
        os.environ["TORCHELASTIC_ERROR_FILE"] = f"{'aab'[RANK]}/attempt_0/{RANK}/error.json"
        support.watchdog.Watchdog._watch = lambda *_: None
        os.environ["TORCHELASTIC_RUN_ID"] = "1"
        def die(*_):
            os.getppid = lambda: 0
            RANK == 0 and emergencies[0].declare("the launcher died")
        RANK < 2 and before(train.Trainer, "step", die, call=2)
    """
    assert set(start(3, out, patch=patch).wait().codes.values()) == {75}
    assert status(out) == ("stopped", 2)


def test_a_restart_takes_the_lock_from_a_frozen_launch_which_then_writes_nothing(out):
    def launched_by(name):
        return f"""
        os.environ["TORCHELASTIC_MAX_RESTARTS"] = "3"
        os.environ["TORCHELASTIC_ERROR_FILE"] = "{out.parent / name}"
        """

    freeze = 'before(train.Trainer, "step", send(signal.SIGSTOP), call=3)'
    frozen = start(0, out, MOE, patch=launched_by("ours") + freeze)
    wait_until(lambda: steps_logged(out) == 2)
    assert "another job" in start(0, out, MOE, patch=launched_by("a stranger")).fails().output
    start(0, out, MOE, patch=launched_by("ours")).succeeds()
    before = contents(out)
    os.kill(*frozen.pids(), signal.SIGCONT)
    frozen.fails()
    assert contents(out) == before
    assert_same_run(out, calm(0, MOE))


TIMEOUT = 20
FLAGS = f"{MOE} --n-layer 2 --bitwise --dtype bfloat16 --steps 1000000 --eval-every 0"


@pytest.mark.soak
@pytest.mark.parametrize("loss", ["SIGTERM", "SIGKILL", "all killed", "all frozen"])
def test_a_job_goes_on_without_the_node_of_rank_0_and_takes_it_back(out, loss):
    port, env = free_port(), {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def node(is_host):
        options = (
            f"--nnodes 1:2 --max-restarts 9 --rdzv-conf is_host={is_host},last_call_timeout=10"
        )
        flags = f"{FLAGS} --timeout {TIMEOUT} --save-every 100"
        return torchrun(2, out, flags, options=options, port=port, env=env)

    def launches(ranks):
        return sum(job.output.count(f"layout  dp {ranks} ") for job in (host, lost, *back))

    def trains_on(ranks):
        """Wait until a new launch with so many ranks has taken a step."""
        began = time.monotonic()
        wait_until(lambda: launches(ranks) > seen[ranks])
        seen[ranks] += 1
        wait_until(lambda: steps_logged(out) and status(out)[0] == "running")
        steps = steps_logged(out)
        wait_until(lambda: steps_logged(out) > steps + 2)
        return time.monotonic() - began

    lost, host, back, seen = node(0), node(1), [], {2: 0, 4: 0}  # the first pid gets rank 0
    trains_on(4)
    assert "layout  dp 4" in lost.output
    pids, logged = lost.pids(), steps_logged(out)
    for pid in pids if loss.startswith("all") else [lost.launcher.pid]:
        os.kill(
            pid, {"SIGTERM": signal.SIGTERM, "all frozen": signal.SIGSTOP}.get(loss, signal.SIGKILL)
        )
    seconds = trains_on(2)
    assert seconds < 60 + (TIMEOUT if loss == "all frozen" else 0)
    if loss.startswith("SIG"):  # the ranks had a warning, so no step is lost
        assert int(host.output.split("resumed from step ")[1].split()[0]) >= logged

    if loss == "all frozen":
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    else:
        back.append(node(0))
    print(f"{loss}: on again after {seconds:.0f} s, and rejoined after {trains_on(4):.0f} s")

    os.kill(host.workers()[0], signal.SIGUSR1)
    for job in host, *(back or [lost]):
        job.succeeds()
    report = json.loads((out / "status.json").read_text())
    assert_same_run(out, calm(0, FLAGS, f"--stop-after {report['step']}"))
