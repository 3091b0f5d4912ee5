"""rendezvous."""

import contextlib
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import parallel
from checkpoint import Ranks


def from_launcher(name: str) -> int:
    """One of torchrun's RANK, LOCAL_RANK, WORLD_SIZE and LOCAL_WORLD_SIZE."""
    return int(os.environ.get(name, name.endswith("SIZE")))


def _choose_interface() -> None:
    """gloo listens at the address of the host's name. One machine needs no name, and on Debian and
    Ubuntu that address is 127.0.1.1, which no other node can reach. Take the first route's then."""
    if from_launcher("WORLD_SIZE") == from_launcher("LOCAL_WORLD_SIZE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with contextlib.suppress(OSError):
        if "GLOO_SOCKET_IFNAME" in os.environ or socket.gethostbyname(os.uname()[1])[:4] != "127.":
            return
    with contextlib.suppress(OSError, IndexError):
        os.environ["GLOO_SOCKET_IFNAME"] = Path("/proc/net/route").read_text().split()[11]


def connect(seconds: float) -> tuple[str, Ranks, Ranks]:
    """Join the ranks that torchrun started. Returns a name that is unique to this launch, all the
    ranks, and the same in a group of their own, for the threads that save.

    The default group is gloo on every device: it carries only votes and other small things.
    """
    launch, timeout = os.urandom(6).hex(), timedelta(seconds=seconds)
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        return launch, Ranks(), Ranks()
    _choose_interface()
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    # After a restart the store still holds the dead workers' addresses, so each launch needs its
    # own key prefix. Launchers do not agree on the restart count; instead every rank posts a
    # fresh random question, and rank 0 answers all that it sees with its own name.
    deadline = time.monotonic() + seconds
    while rank == 0 and store.add(f"{launch}/answered", 0) < world - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("some ranks did not join within --timeout")
        for peer in range(1, world):
            store.set(f"answer/{store.get(f'question/{peer}').decode()}", launch)
        time.sleep(0.01)
    if rank > 0:
        store.set(f"question/{rank}", launch)
        launch = store.get(f"answer/{launch}").decode()
        store.add(f"{launch}/answered", 1)
    store = dist.PrefixStore(launch, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    return launch, Ranks(dist.group.WORLD), Ranks(dist.new_group(None, timeout, "gloo"))


def all_ranks(mesh: parallel.Mesh) -> Ranks:
    return Ranks(dist.group.WORLD if mesh.world.size > 1 else None)
