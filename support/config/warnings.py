"""Settings that can run, but are probably not what the user means."""

from collections.abc import Iterator, Sequence
from typing import Any

from support.config.flags import Config, Parser, dashed, underscores_to_dashes
from support.data.dataset import Data
from support.runtime.devices import why_not_the_gpus


def warnings_for(cfg: Config, given: dict[str, Any], world: int) -> Iterator[str]:
    """One line for each, from a plan's settings and those that the user gave."""
    if (
        given.get("device", "auto") == "auto"
        and cfg.device == "cpu"
        and (why := why_not_the_gpus())
    ):
        yield f"running on the CPU, because {why}"
    if cfg.steps:
        yield from _about_learning(cfg)
    for name, reason in _idle_flags(cfg, world).items():
        if given.get(name, getattr(Config, name)) != getattr(Config, name):
            flag = dashed(f"no_{name}" if given[name] is False else name)
            yield f"{flag} has no effect {reason}"
    if cfg.pp == 1 and cfg.schedule != "1f1b":
        yield f"--schedule {cfg.schedule} gains nothing without --pp"


def repeated_paths(argv: Sequence[str]) -> Iterator[str]:
    """As with any flag, the last one counts. With data, people expect them to add up."""
    parser = Parser()
    for flag in "--data", "--val-data", "--mix":
        parser.add_argument(flag, action="append", default=[])
    for name, paths in vars(parser.parse_known_args(underscores_to_dashes(argv))[0]).items():
        if len(set(paths)) > 1:
            remedy = "put them in one folder" if name == "val_data" else "name them in one --mix"
            yield f"{dashed(name)} is given twice, and only {paths[-1]} is read: for both, {remedy}"


def repeated_sources(data: Data, epochs: list[float]) -> Iterator[str]:
    """Past about four epochs, repeated data is worth much less (Muennighoff et al. 2023)."""
    pairs = zip(data.corpora, epochs, strict=True)
    if often := [f"{corpus.name} {n:.1f} times" for corpus, n in pairs if corpus.name and n > 4]:
        yield f"the run passes over {', '.join(often)}: lower the weight in --mix, or add data"


def _about_learning(cfg: Config) -> Iterator[str]:
    if cfg.warmup_steps > cfg.steps:
        yield (
            f"the run ends at step {cfg.steps} of {cfg.warmup_steps} of warm-up, and never reaches "
            f"--lr: use --warmup-steps {cfg.steps // 10}"
        )
    if cfg.lr < cfg.min_lr and cfg.lr_schedule != "constant":
        yield (
            f"--lr {cfg.lr:g} is below --min-lr {cfg.min_lr:g}, so the rate rises where it should "
            f"decay: use --min-lr {cfg.lr / 10:g}"
        )
    if cfg.init_from and not cfg.branch_from and cfg.lr >= Config.lr:
        yield (
            f"--lr {cfg.lr:g} is a rate for new weights, and can undo what those of --init-from "
            "have learnt: try --lr 1e-4"
        )
    if cfg.n_expert > 1 and cfg.moe_top_k == 1 and cfg.moe_norm_gates:
        yield (
            "with --moe-top-k 1 every gate is 1, so the language loss never reaches the router: "
            "start a new model with --no-moe-norm-gates"
        )


def _idle_flags(cfg: Config, world: int) -> dict[str, str]:
    """The flags that nothing in this run reads, and why."""
    idle: dict[str, str] = {}
    if not cfg.n_expert:
        names = "moe_top_k", "moe_every", "moe_aux_coef", "moe_norm_gates"
        idle |= dict.fromkeys(names, "without --n-expert")
    if cfg.lr_schedule == "constant":
        idle["min_lr"] = "with --lr-schedule constant"
    if cfg.init_from or cfg.branch_from:
        idle["init_std"] = "on weights that come from a checkpoint"
    if cfg.keep_every > cfg.steps:
        idle["keep_every"] = f"in a run of {cfg.steps} steps"
    if (cfg.stop_after or 0) > cfg.steps:
        idle["stop_after"] = f"in a run of {cfg.steps} steps"
    if world == 1:
        idle["timeout"] = "with one rank"
    alike = world // cfg.pp // (min(cfg.tp, cfg.ep * cfg.etp) if cfg.n_expert else cfg.tp)
    if alike == cfg.optimizer_instances:
        idle["shard_weights"] = "where no ranks share an optimizer: it needs a larger dp or --cp"
    return idle
