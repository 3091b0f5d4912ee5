"""Making NCCL take its memory at start-up."""

import torch

import parallel
from support.config import Config


def groups_of_a_step(mesh: parallel.Mesh, cfg: Config) -> list[parallel.Group]:
    """One group for each communicator on which a step calls a collective."""
    groups = [mesh.tp, mesh.cp, mesh.ep]
    if cfg.optimizer == "muon":
        groups.append(mesh.etp)
    kinds = [mesh.of_split, mesh.of_whole]
    if cfg.tie_embeddings:
        kinds.append(mesh.of_tied)
    if cfg.n_expert:
        kinds.append(mesh.of_expert)
    for replicas in kinds:
        groups += [replicas.sharers, replicas.copies]
    by_communicator = {group.handle: group for group in groups if group.size > 1}
    return list(by_communicator.values())


def open_communicators(mesh: parallel.Mesh, cfg: Config, large: int = 1 << 24) -> None:
    """NCCL takes its buffers at the first call of each kind, when torch's cache may hold all the
    memory. So make those calls now, with a small and a large message, whose algorithms differ.
    A pipeline's first send comes before the cache has grown."""
    for group in groups_of_a_step(mesh, cfg):
        for width in 1, max(1, large // group.size):
            rows = torch.zeros(group.size, width, device=mesh.device)
            group.start_all_reduce(rows).wait()
            group.start_all_gather(rows).wait()
            group.start_reduce_scatter(rows).wait()
            if group.handle is mesh.ep.handle:
                group.start_all_to_all(torch.empty_like(rows), rows).wait()
