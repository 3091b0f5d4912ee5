"""Jobs that torchrun restarts, on whichever nodes are left (--nnodes MIN:MAX --max-restarts N)."""

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import IO

RESTART_ME = 75  # an exit code (EX_TEMPFAIL): torchrun restarts only workers that have failed
# A scheduler takes a node away with these. SIGINT and SIGUSR1 are requests to stop the whole job.
_NODE_IS_GOING = ("SIGTERM", "SIGHUP", "the launcher died")


def may_restart() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def this_launcher() -> str:
    """A name that lasts through restarts. Each torchrun makes one folder, with a random name, for
    its workers' error files: FOLDER/attempt_N/LOCAL_RANK/error.json."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", str(os.getpid())))
    folder = error_file.parents[2] if len(error_file.parents) > 2 else error_file
    return f"{socket.gethostname()}:{folder}"


def should_restart(reasons: list[str | None], launchers: list[str]) -> bool:
    """Given each rank's reason to stop: whether some nodes are going, and the rest should go on."""
    by_node: dict[str, list[str | None]] = {}
    for launcher, reason in zip(launchers, reasons, strict=True):
        by_node.setdefault(launcher, []).append(reason)
    staying = [node for node in by_node.values() if not all(r in _NODE_IS_GOING for r in node)]
    return may_restart() and 0 < len(staying) < len(by_node) and not any(map(any, staying))


# A frozen node keeps its lock on the run's folder. So .lock says which launch holds it, and which
# launchers took part. If one of those is in a new launch, the old one is over, and loses the lock.


def _holder(folder: Path) -> dict:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((folder / ".lock").read_bytes())
    return {}


def break_stale_lock(folder: Path, launchers: list[str]) -> None:
    if set(launchers) & set(_holder(folder).get("launchers", [])):
        (folder / ".lock").unlink()


def sign_lock(lock: IO[bytes], launch: str, launchers: list[str]) -> None:
    lock.truncate(0)
    lock.write(json.dumps({"launch": launch, "launchers": [*{*launchers}]}).encode())
    lock.flush()


def is_superseded(folder: Path, launch: str) -> bool:
    """True on a node that wakes up after the job has gone on without it."""
    return may_restart() and _holder(folder).get("launch", launch) != launch
