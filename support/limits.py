"""The largest sizes that a run may ask for. They lie well above any real model or batch, and keep
a slip of the finger from costing minutes."""

from support.flags import Config, dashed

LIMITS = {
    "n_layer": 2**11,
    "n_embd": 2**20,
    "n_head": 2**14,
    "n_kv_head": 2**14,
    "head_dim": 2**14,
    "ffn_hidden": 2**24,
    "vocab_size": 2**26,
    "n_expert": 2**13,
    "seq_len": 2**24,
    "global_batch_size": 2**32,
}
EXPERTS = 2**17  # in all layers together: start-up builds each one


def past_limits(cfg: Config) -> str | None:
    """The refusal of a run that is too large for any machine."""
    for name, limit in LIMITS.items():
        if (value := getattr(cfg, name) or 0) > limit:
            return f"{dashed(name)} {value} is past the limit of {limit:,}: lower it"
    if (experts := cfg.n_layer // cfg.moe_every * cfg.n_expert) > EXPERTS:
        return (
            f"{experts:,} experts in all layers are past the limit of {EXPERTS:,}: lower "
            "--n-expert or --n-layer, or raise --moe-every"
        )
    return None
