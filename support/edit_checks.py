"""Faults of an edit that would make the ranks' parts of the model differ, in silence."""

import itertools
import zlib
from collections import Counter

import torch

import model
import parallel
from checkpoint import Ranks
from support.config import Config
from support.errors import RunError, UsageError
from support.outline import outline


def match_one_process(net: model.Transformer) -> None:
    """Freeze on this rank what one process would. An edit that freezes by a layer's place, or at
    one end of a tied table, would otherwise do so on some pipeline stages and not on others."""
    whole = outline(net.cfg, net.seq_len)
    is_trained = {shard.name: shard.param.requires_grad for shard in parallel.shards_of(whole)}
    for shard in parallel.shards_of(net):
        if shard.name in is_trained:
            shard.param.requires_grad_(is_trained[shard.name])
    if net.setup.mesh.ep.size > 1:
        _check_experts(whole)


def _check_experts(whole: model.Transformer) -> None:
    """Refuse a plain parameter or a buffer inside an expert. Every rank of a stage is taken to hold
    those, but only some ranks hold a given expert."""
    for name, layer in whole.named_layers.items():
        for path, module in layer.named_modules(prefix=name):
            experts = getattr(module, "experts", torch.nn.Module())
            for key, x in experts.state_dict(prefix=f"{path}.experts.", keep_vars=True).items():
                is_declared = hasattr(x, "shard") and x.shard.role != "plain"
                if hasattr(module, "run") and not is_declared:
                    raise UsageError(
                        f"{key} is inside an expert, which only some ranks hold: use "
                        "setup.parameter, put it in MixtureOfExperts, or use --ep 1 --etp 1"
                    )


def checked_schedule(cfg: Config, n_micro: int) -> parallel.Schedule:
    """`parallel.make_schedule`, if it has each pass once, and on its stage. A W may be absent."""
    schedule = parallel.make_schedule(cfg.schedule, cfg.pp, n_micro, cfg.virtual_stages)
    found = Counter((stage, action) for stage, actions in enumerate(schedule) for action in actions)
    wanted: Counter[tuple[int, parallel.Action]] = Counter()
    for chunk, stage in enumerate(cfg.stage_of):
        for kind, micro in itertools.product("FBW", range(n_micro)):
            wanted[stage, parallel.Action(kind, chunk, micro)] = 1
    for stage, action in wanted | found:
        count = found[stage, action]
        is_absent_w = action.kind == "W" and count == 0
        if count != wanted[stage, action] and not is_absent_w:
            raise RunError(
                f"with {n_micro} micro-batches, stage {stage} has {action} {count} times: "
                f"make_schedule has to list it {wanted[stage, action]} times"
            )
    return schedule


def check_replicas_agree(net: model.Transformer, ranks: Ranks) -> None:
    """Raise an error unless the ranks agree on which weights are frozen, and on the value of each
    buffer, of which a checkpoint has only one copy."""
    mine = {}
    for name, buffer in net.saved_buffers().items():
        as_bytes = buffer.view(-1).view(torch.uint8).cpu().numpy()
        mine[f"the buffer {name}"] = zlib.crc32(as_bytes.data)
    for shard in parallel.shards_of(net):
        mine[f"{shard.name}.requires_grad"] = shard.param.requires_grad

    def differing(everyones: list[dict[str, int]]) -> list[str]:
        """The names whose values differ. A rank has only some of the names, so each of its values
        is compared with that of the last rank that has the same name."""
        last = {name: value for of_rank in everyones for name, value in of_rank.items()}
        return [name for of_rank in everyones for name in of_rank if of_rank[name] != last[name]]

    if names := ranks.together(lambda: mine, differing):
        raise RunError(
            f"{names[0]} differs between ranks: change it alike on all, as from the step's totals, "
            "or use persistent=False"
        )
