"""Joining the ranks that torchrun started, and what it tells them about themselves."""

import contextlib
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import parallel
import support
from checkpoint import Ranks


def from_launcher(name: str) -> int:
    """One of torchrun's RANK, LOCAL_RANK, WORLD_SIZE and LOCAL_WORLD_SIZE."""
    alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}
    return int(os.environ.get(name, alone[name]))


def has_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launcher_name(launch: str) -> str:
    """A name that tells this rank's torchrun from every other, and outlasts its restarts. It comes
    from the random FOLDER in torchrun's path FOLDER/attempt_N/RANK/error.json. Under `--log-dir
    /dev/null` there is no such folder, and the name holds for this launch alone."""
    folder = os.getenv("TORCHELASTIC_ERROR_FILE", "").rsplit("/attempt_")[0]
    return f"{os.uname().nodename}:{folder or launch + os.getenv('GROUP_RANK', '')}"


def was_born_an_orphan() -> bool:
    """Whether torchrun died before this process could note its parent in `support.PARENT`. The
    noted parent is then the process that adopts orphans. A direct child of torchrun is recognized
    by leading its own session, and torchrun by having libtorch loaded."""
    if not has_launcher() or os.getsid(0) != os.getpid():
        return False
    parent = Path(f"/proc/{support.PARENT}")
    try:
        is_torchrun = b"libtorch" in (parent / "maps").read_bytes()
        is_its_child = b"TORCHELASTIC_RUN_ID=" in (parent / "environ").read_bytes()  # a profiler
    except OSError:
        return support.PARENT == 1
    return not is_torchrun and not is_its_child


def _choose_interface() -> None:
    """Choose gloo's network interface, unless GLOO_SOCKET_IFNAME is set. By default gloo listens at
    the address of the host's name. A job on one machine uses the loopback interface instead. On
    Debian and Ubuntu the name's address is 127.0.1.1, which no other node can reach, so a job on
    several nodes then uses the interface of the first route."""
    if from_launcher("WORLD_SIZE") == from_launcher("LOCAL_WORLD_SIZE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    with contextlib.suppress(OSError):
        if not socket.gethostbyname(os.uname().nodename).startswith("127."):
            return
    with contextlib.suppress(OSError, IndexError):
        # Line 0 is the table's heading, and the first column is the interface's name.
        first_route = Path("/proc/net/route").read_text().splitlines()[1]
        os.environ["GLOO_SOCKET_IFNAME"] = first_route.split()[0]


def _agree_on_name(store: dist.Store, rank: int, world: int, name: str, seconds: float) -> str:
    """Rank 0's `name`. After a restart the store still holds the keys of the dead workers, and
    launchers do not agree on the number of restarts. So every rank posts its own fresh name as a
    question, and rank 0 answers all the questions that it sees."""
    if rank > 0:
        store.set(f"question/{rank}", name)
        answer = store.get(f"answer/{name}").decode()
        store.add(f"{answer}/answered", 1)
        return answer
    deadline = time.monotonic() + seconds
    while store.add(f"{name}/answered", 0) < world - 1:  # adding 0 reads the counter
        if time.monotonic() > deadline:
            raise dist.DistStoreError("some ranks did not join within --timeout")
        for peer in range(1, world):
            question = store.get(f"question/{peer}").decode()
            store.set(f"answer/{question}", name)
        time.sleep(0.01)
    return name


def connect(seconds: float) -> tuple[str, Ranks, Ranks]:
    """Join the ranks that torchrun started. Returns a name that is unique to this launch, all the
    ranks, and the same in a group of their own, for the threads that save.

    The default group is gloo on every device: it carries only votes and other small things.
    """
    launch = os.urandom(6).hex()
    # There is nothing to join in a single process, or under a tool's --ranks, whose launcher has
    # joined the ranks already. Such a tool does not use the result.
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        return launch, Ranks(), Ranks()
    _choose_interface()
    timeout = timedelta(seconds=seconds)
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    launch = _agree_on_name(store, rank, world, launch, seconds)
    store = dist.PrefixStore(launch, store)  # which hides the dead workers' addresses
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    return launch, Ranks(dist.group.WORLD), Ranks(dist.new_group(None, timeout, "gloo"))


def all_ranks(mesh: parallel.Mesh) -> Ranks:
    return Ranks(dist.group.WORLD if mesh.world.size > 1 else None)
