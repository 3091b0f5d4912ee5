import torch

from parallel import Group


def lay_out(cfg, world):
    ranks = torch.arange(world)
    grid = ranks.reshape(cfg.pp, -1, cfg.cp, cfg.tp)
    return {
        "tp": grid,
        "cp": grid.transpose(2, 3),
        "dp": grid.transpose(1, 3),
        "pp": grid.transpose(0, 3),
        "ep": ranks.reshape(cfg.pp, -1, cfg.ep * cfg.etp),
        "etp": ranks.reshape(-1, cfg.etp),
        "world": ranks[None],
    }


def my_group(name, grid, rank, new_group):
    if grid.shape[-1] == 1:
        return Group(name)
    rows = grid.reshape(-1, grid.shape[-1]).tolist()
    handles = [new_group(row) for row in rows]
    number = next(number for number, row in enumerate(rows) if rank in row)
    return Group(name, rows[number].index(rank), len(rows[number]), handles[number])
