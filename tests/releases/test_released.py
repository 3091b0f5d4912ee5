"""The flags, commands and runs of each release stay as they were. Only add to these lists."""

import argparse
import importlib
import json
import operator
import os
import re
import shutil
import tomllib
from pathlib import Path

import pytest

import checkpoint
from harness import (
    ROOT,
    SCRATCH,
    assert_one_history,
    assert_same_run,
    bare,
    calm,
    launches,
    metrics,
    quick,
)
from support.config import Config, dashed
from support.flags import parse_flags
from support.rules import fill_in
from tools._common import cli

# What each release itself gave for some commands.
RECORDED = sorted((ROOT / "tests/fixtures").glob("release_*/recorded.json"))
RUNS = [run for path in RECORDED for run in json.loads(path.read_text())["runs"]]

PATHS = "data mix val_data config init_from branch_from"
WITHOUT_DEFAULT = (
    f"{PATHS} vocab_size token_dtype n_kv_head ffn_hidden init_std head_dim epochs "
    "micro_batch_size min_lr decay_steps virtual_stages stop_after time_limit"
)
OFF = "mask_documents tie_embeddings qk_norm qkv_bias shard_weights recompute compile bitwise"
TRAIN_FLAGS = {
    **dict.fromkeys(WITHOUT_DEFAULT.split()),
    **dict.fromkeys(OFF.split(), False),
    **dict(n_layer=4, n_head=4, n_embd=128, seq_len=64, dropout=0.0, rope_theta=10000.0),
    **dict(n_expert=0, moe_top_k=2, moe_every=1, moe_aux_coef=0.01, moe_norm_gates=True),
    **dict(steps=600, global_batch_size=16, seed=0, optimizer="adamw", lr=0.003, warmup_steps=50),
    **dict(lr_schedule="cosine", beta1=0.9, beta2=0.95, weight_decay=0.1, grad_clip=1.0),
    **dict(tp=1, cp=1, pp=1, ep=1, etp=1, schedule="1f1b", optimizer_instances=1),
    **dict(device="auto", dtype="auto", timeout=600.0, out_dir="out", log_every=50),
    **dict(eval_every=200, eval_tokens=32768, save_every=0, save_minutes=5.0),
    **dict(keep_last=3, keep_every=0),
}
CHOICES = {
    "optimizer": "adamw muon",
    "lr_schedule": "cosine wsd constant",
    "schedule": "1f1b gpipe interleaved zero-bubble",
    "device": "auto cpu cuda mps",
    "token_dtype": "uint16 uint32",
    "dtype": "auto float32 bfloat16 float64",
}
TOOL_FLAGS = {  # with their defaults; positional arguments are in their order
    "bench": {"names": None, "--text": None, "--nanogpt": None, "--rounds": 3, "--json": None},
    "figures": {"names": None, "--out": Path("docs"), "--json": None},
    "hf import": {"source": None, "out": None},
    "hf export": {"source": None, "out": None, "--dtype": "float32", "--shard-mb": 5000},
    "prepare": {
        **{"inputs": None, "--tokenizer": None, "--out": None},
        "--text-key": None,  # still "text" in any record that has it, as test_prepare.py holds
        **{"--end-of-text": None, "--val-tokens": None, "--shard-tokens": 10**8},
        **{"--seq-len": None, "--val-data": None},
    },
    "sample": {
        **{"run": None, "--prompt": "", "--max-tokens": 400, "--temperature": 0.8},
        **{"--top-k": 50, "--seed": 0, "--tokenizer": None},
        **{"--chat": False, "--system": None, "--device": "auto"},
    },
    "evaluate": {
        **{"run": None, "--data": None, "--seq-len": None, "--token-dtype": None},
        **{"--device": "auto", "--json": None},
    },
    "plan": {
        **{"--ranks": 1, "--gpu": None, "--memory-gb": None, "--ranks-per-node": None},
        **{"--search": False, "--json": None},
    },
}


@quick
def test_every_flag_of_train_has_its_default_and_each_of_its_choices(tmp_path):
    (config := tmp_path / "empty.toml").touch()
    derived = {
        name: vars(fill_in(Config()))[name] for name in ("lr", "warmup_steps", "moe_norm_gates")
    }
    assert TRAIN_FLAGS.items() <= (vars(Config()) | derived).items()
    for name, default in TRAIN_FLAGS.items():
        if isinstance(default, bool):
            assert parse_flags([dashed(name)]) == {name: True}
            assert parse_flags([dashed(f"no_{name}")]) == {name: False}
            continue
        usual = str(config) if name in PATHS.split() else 1 if default is None else default
        for value in CHOICES.get(name, "").split() or [usual]:
            expected = os.path.abspath(value) if name == "out_dir" else value
            assert parse_flags([dashed(name), str(value)]) == {name: expected}


class FoundParser(BaseException):
    pass


@quick
@pytest.mark.parametrize("command", TOOL_FLAGS)
def test_every_flag_of_a_tool_has_its_default(monkeypatch, command):
    def stop(parser, *_):
        raise FoundParser(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
    monkeypatch.setattr(cli, "run", operator.call)
    tool, *subcommands = command.split()
    with pytest.raises(FoundParser) as found:
        importlib.import_module(f"tools.{tool}").main()
    actions = found.value.args[0]._actions
    for name in subcommands:
        actions = next(action for action in actions if action.choices).choices[name]._actions

    old = TOOL_FLAGS[command]
    new = {name: a.default for a in actions for name in a.option_strings or [a.dest]}
    assert {name: new.get(name, "gone") for name in old} == old
    assert [name for name in new if name[0] != "-"] == [name for name in old if name[0] != "-"]


@quick
def test_every_command_and_preset_is_there():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    tools = "verify", "sample", "prepare", "hf", "plan", "evaluate", "trace"
    assert {"nanoshard", *(f"nanoshard-{tool}" for tool in tools)} <= scripts.keys()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {"train", "test", "test-gpu", "lint"} <= set(targets)
    presets = {path.name for path in (ROOT / "configs").iterdir()}
    assert {"gpt_124m.toml", "shakespeare_cpu.toml", "slurm.sh"} <= presets
    assert {"llama_1b.toml", "llama_8b.toml", "mixtral_8x7b.toml"} <= presets


@pytest.mark.parametrize("run", RUNS, ids=operator.itemgetter("flags"))
def test_a_command_gives_the_run_that_it_gave_in_the_release(run):
    out = calm(run["ranks"], run["flags"])
    for line, recorded in zip(metrics(out), run["metrics"], strict=True):
        assert {name: line[name] for name in recorded} == pytest.approx(recorded, rel=1e-9, abs=0)
    assert vars(checkpoint.read_state(checkpoint.latest(out))) == run["state"]
    weights = checkpoint.read_tensors(checkpoint.latest(out), "model.")
    sums = {name: float(weight.abs().sum()) for name, weight in weights.items()}
    assert sums == pytest.approx(run["weight_sums"], rel=1e-9, abs=0)
    assert set(run["files"]) <= {str(path.relative_to(out)) for path in out.rglob("*")}


@pytest.mark.parametrize("release", ["release_4", "release_5"])
def test_a_whole_folder_of_a_release_goes_on_without_its_flags(out, release):
    """Each is named by its format, and was stopped at step 3."""
    flags = "--n-layer 1 --n-embd 8 --n-head 2 --ffn-hidden 8 --vocab-size 256 --qk-norm"
    shutil.copytree(ROOT / "tests/fixtures" / release / "run", out)
    bare(out, ["--data", SCRATCH / "text.txt"]).succeeds()  # which has moved
    assert_same_run(out, calm(0, flags, "--tie-embeddings --min-lr 0.002"), 1e-9)
    assert_one_history(out, launches=2)
    assert [line["step"] for line in launches(out)] == [0, 3]
