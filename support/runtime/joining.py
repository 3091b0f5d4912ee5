"""How the processes that torchrun starts find each other."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist


def connect(timeout: timedelta) -> str:
    """Join the ranks that torchrun started, and return a name that is unique to this launch.

    The default group is gloo on every device: it carries only small Python objects.
    """
    launch = uuid.uuid4().hex[:12]
    if "WORLD_SIZE" not in os.environ:
        return launch
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    # After a restart the store still holds the dead workers' addresses, so each launch needs its
    # own key prefix. Launchers do not agree on the restart count; instead every rank posts a
    # fresh random question, and rank 0 answers all that it sees with its own name.
    if rank == 0:
        deadline = time.monotonic() + timeout.total_seconds()
        while store.add(f"{launch}/answered", 0) < world - 1:
            if time.monotonic() > deadline:
                raise dist.DistStoreError("some ranks did not join within --timeout")
            for peer in range(1, world):
                store.set(f"answer/{store.get(f'question/{peer}').decode()}", launch)
            time.sleep(0.01)
    else:
        store.set(f"question/{rank}", launch)
        launch = store.get(f"answer/{launch}").decode()
        store.add(f"{launch}/answered", 1)
    store = dist.PrefixStore(launch, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    return launch
