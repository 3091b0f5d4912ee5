"""Nothing that release 1.0 (commit 3398c4d) offered breaks. Only ever add to these lists."""

import argparse
import importlib
import inspect
import json
import operator
import re
import tomllib
from pathlib import Path

import pytest

import checkpoint
import train
from harness import MOE, ROOT, TINY, Share, calm, metrics, quick, trainer, words
from tools import _command

# What the release itself gave, for the commands in that file and for released_program.py.
RECORDED = json.loads((ROOT / "tests/fixtures/release_1/recorded.json").read_text())

# Each module's public names, with their arguments. `...` is a default that is no plain value.
# `train.Config` is also the list of train.py's flags.
NAMES = """
train
    RunError
    UsageError
    Config(data=None, val_data=None, vocab_size=None, n_layer=4, n_head=4, n_kv_head=None,
            n_embd=128, ffn_hidden=None, seq_len=64, tie_embeddings=False, dropout=0.0,
            init_std=None, n_expert=0, moe_top_k=2, moe_every=1, moe_aux_coef=0.01, steps=600,
            global_batch_size=16, micro_batch_size=None, seed=0, optimizer="adamw", lr=0.003,
            min_lr=None, warmup_steps=50, lr_schedule="cosine", beta1=0.9, beta2=0.95,
            weight_decay=0.1, grad_clip=1.0, tp=1, pp=1, ep=1, etp=1, schedule="1f1b",
            virtual_stages=None, optimizer_instances=1, recompute=False, device="auto",
            dtype="auto", compile=False, timeout=600.0, config=None, out_dir="out", init_from=None,
            log_every=50, eval_every=200, eval_tokens=32768, save_every=0, save_minutes=5.0,
            keep_last=3, stop_after=None, time_limit=None)
    Parser(**options)
    Parser.error(message)
    parse_flags(argv)
    Plan(cfg, shape, data)
    prepare(given, world)
    Tokenizer(about, files=...)
    Tokenizer.load(about, folder)
    Tokenizer.conflicts_with(other)
    Tokens(sources, vocab_size, start=0, stop=None)
    Tokens.read(start, count)
    Tokens.n_windows(seq_len)
    Tokens.windows(numbers, seq_len)
    Tokens.fingerprint()
    Data(train, val, tokenizer, fingerprint)
    list_files(path)
    shuffled(samples, n_windows, seed)
    learning_rate(cfg, step)
    start_mesh(cfg)
    Trainer(plan, mesh)
    Trainer.step(votes=...)
    Trainer.evaluate(give_up=...)
    Trainer.boxes(optimizer=True, once=False)
    Trainer.load(path, manifest, optimizer)
    one_line_errors()
    user_errors()
    run_and_exit(task)
    main(argv=None)
    Batch
    Box
    CheckpointError
    ModelConfig
    TrainState
    Transformer
    hash32
model
    ModelConfig(vocab_size, n_layer, n_head, n_kv_head, n_embd, ffn_hidden, tie_embeddings=False,
            n_expert=0, moe_top_k=2, moe_every=1, rope_theta=10000.0, norm_eps=1e-05)
    ModelConfig.head_dim
    ModelConfig.expert_layers
    ModelConfig.count_parameters(active=False)
    Batch(*, weight_grads=..., tokens, targets, cos, sin, scale=1.0, noise=None, cache=None,
            loss=None, balance=..., load=...)
    hash32(*numbers)
    Transformer(cfg, seq_len, mesh=..., *, dtype=..., virtual_stages=1, dropout=0.0,
            balance_coef=0.0, fuse=...)
    Transformer.initialize(seed, std)
    Transformer.dropout_keys(seed, samples)
    Transformer.batch(windows, scale, noise=None)
    Transformer.forward(tokens, cache=None)
parallel
    Group(name="alone", rank=0, size=1, handle=None)
    Group.all_reduce(x)
    Group.all_to_all(out, x, receive=None, send=None)
    Group.all_gather(rows)
    Group.reduce_scatter(rows)
    Group.span(n)
    Replicas(sharers=..., copies=..., across_stages=False)
    Mesh(device=..., world=..., dp=..., tp=..., pp=..., ep=..., etp=..., of_split=..., of_whole=...,
            of_tied=..., of_expert=...)
    build_mesh(rank, world, device, new_group, *, tp=1, pp=1, ep=1, etp=1, optimizer_instances=1)
    connect(timeout)
    Shard(name, shape, role, split, replicas)
    Shard.allocate(dtype, device)
    shards_of(module)
    Share(shard, start, weights, grad)
    Bucket(shards)
    Bucket.start_sum()
    Bucket.start_gather()
    Bucket.wait()
    DataParallel(layers)
    DataParallel.before_forward(layer)
    DataParallel.after_last_backward(layer)
    DataParallel.finish_sums()
    DataParallel.start_gathers()
    DataParallel.squared_norm()
    all_gather(x, group, dim)
    reduce_scatter(x, group, dim)
    MicroBatch(*, weight_grads=...)
    column_linear(x, weight, batch)
    row_linear(x, weight, batch)
    vocab_parallel_embedding(tokens, table, rows, tp)
    softmax_terms(logits, targets, first)
    vocab_parallel_cross_entropy(terms, tp)
    all_to_all(x, group, receive, send)
    visit_experts(x, chosen, gates, experts, n_local, mesh)
    grouped_linear(x, weights, counts, batch, *, column)
    SCHEDULES
    Action(kind, chunk, micro)
    split_layers(n_layer, n_chunks)
    make_schedule(name, pp, n_micro, virtual=1)
    timeline(schedule)
    Pipeline(chunks, mesh, data_parallel, schedule, recompute, new_activation)
    Pipeline.run(batches, train)
checkpoint
    FORMAT
    CheckpointError
    TrainState(step=0, consumed_train_samples=0, skipped_train_samples=0, consumed_valid_samples=0)
    TrainState.state_dict()
    TrainState.from_state_dict(counters)
    Box(name, shape, start, data)
    read_manifest(path)
    verify(path, rank=0, world=1)
    load(path, manifest, boxes)
    latest(out_dir)
    locate(path)
    read_state(path)
    read_tensors(path, prefix="")
    Checkpointer(out_dir, group=None, keep_last=0, launch="")
    Checkpointer.together(task)
    Checkpointer.on_rank_0(task)
    Checkpointer.lock(warn)
    Checkpointer.verify(path)
    Checkpointer.find(warn)
    Checkpointer.tidy()
    Checkpointer.save(state, boxes, info, attachments=..., before_commit=...)
    Checkpointer.poll(wait=False)
tools.bench
    launch(ranks, command, **env)
    main()
tools.figures
    main()
tools.hf
    import_model(source, out)
    export_model(run, out, dtype="float32", shard_mb=5000)
    main()
tools.launch
    main()
tools.prepare
    main()
tools.sample
    load_model(path, device="cpu")
    generate(model, prompt, *, temperature=1.0, top_k=0, seed=0, vocab_size=None, use_cache=True)
    main()
tools.verify
    Report(failure, errors, numbers, bytes_per_step)
    compare(argv)
    main()
"""
CHOICES = {
    "optimizer": "adamw muon",
    "lr_schedule": "cosine wsd constant",
    "schedule": "1f1b gpipe interleaved zero-bubble",
    "device": "auto cpu cuda mps",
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
    },
    "sample": {
        **{"run": None, "--prompt": "", "--max-tokens": 400, "--temperature": 0.8},
        **{"--top-k": 50, "--seed": 0, "--tokenizer": None},
    },
}


def released(module):
    """Each name of a module, with its parameters if it has a list of them."""
    block = re.search(rf"^{module}\n((?: .*\n)+)", NAMES, re.MULTILINE)[1]
    for name, arguments in re.findall(r"([\w.]+)(\([^)]*\))?", block):
        function = eval(f"(lambda {arguments[1:-1]}: None)")
        yield name, list(inspect.signature(function).parameters.values()) if arguments else None


def breaks(old, function):
    """How a call that fitted the `old` parameters could fail now, or mean something else."""
    new = {n: p for n, p in inspect.signature(function).parameters.items() if n != "self"}
    by_place = [name for name, now in new.items() if now.kind == now.POSITIONAL_OR_KEYWORD]
    for place, was in enumerate(old):
        now = new.pop(was.name, None)
        if now is None:
            yield f"{was.name} is gone"
        elif was.kind == was.POSITIONAL_OR_KEYWORD and by_place[place:][:1] != [was.name]:
            yield f"{was.name} has moved"
        elif was.default is not was.empty and now.default is now.empty:
            yield f"{was.name} has lost its default"
        elif was.default not in (was.empty, ..., now.default):
            yield f"{was.name} has the default {now.default!r}, not {was.default!r}"
    for name, now in new.items():
        if now.default is now.empty and now.kind not in (now.VAR_POSITIONAL, now.VAR_KEYWORD):
            yield f"{name} is new, and has no default"


@quick
@pytest.mark.parametrize("module", re.findall(r"^\S+", NAMES, re.MULTILINE))
def test_every_name_is_where_it_was_and_takes_its_arguments(module):
    found = []
    for name, old in released(module):
        thing = operator.attrgetter(name)(importlib.import_module(module))
        if old is not None:
            found += [f"{name}: {problem}" for problem in breaks(old, thing)]
    assert found == []


@quick
def test_every_object_has_its_attributes(out):
    whole = trainer()
    shard = whole.data_parallel.shares[0].shard
    for thing, names in [
        (whole, "cfg data mesh state model data_parallel optimizer pipeline n_val"),
        (whole.data.train, "length vocab_size"),
        (whole.model, "cfg seq_len master chunks layers"),
        (whole.data_parallel, "buckets shares"),
        (whole.data_parallel.buckets[0], "replicas weights grads my_grads shares"),
        (whole.pipeline, "chunks pp data_parallel schedule recompute new_activation"),
        (shard, "name shape role split replicas rows start stop param grad"),
        (checkpoint.Checkpointer(out), "out_dir group keep_last rank world saved_step"),
    ]:
        assert [name for name in names.split() if not hasattr(thing, name)] == [], thing


@quick
def test_every_flag_of_train_is_taken_with_each_of_its_choices(tmp_path):
    (config := tmp_path / "empty.toml").touch()
    paths = dict.fromkeys(["data", "val_data", "init_from", "config"], str(config))
    for field in dict(released("train"))["Config"]:
        flag = field.name.replace("_", "-")
        if field.default is False:
            assert train.parse_flags([f"--{flag}"]) == {field.name: True}
            assert train.parse_flags([f"--no-{flag}"]) == {field.name: False}
            continue
        usual = paths.get(field.name, 1) if field.default is None else field.default
        for value in CHOICES.get(field.name, "").split() or [usual]:
            assert train.parse_flags([f"--{flag}", str(value)]) == {field.name: value}


class FoundParser(BaseException):
    pass


@quick
@pytest.mark.parametrize("command", TOOL_FLAGS)
def test_every_flag_of_a_tool_has_its_default(monkeypatch, command):
    def stop(parser, *_):
        raise FoundParser(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
    monkeypatch.setattr(_command, "run", operator.call)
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
    assert scripts["nanoshard"] == "tools.launch:main"
    for tool in "verify", "sample", "prepare", "hf":
        assert scripts[f"nanoshard-{tool}"] == f"tools.{tool}:main"
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {"train", "test", "lint"} <= set(targets)
    presets = {path.name for path in (ROOT / "configs").iterdir()}
    assert {"gpt_124m.toml", "shakespeare_cpu.toml", "slurm.sh"} <= presets


def test_a_program_written_for_the_release_gives_the_numbers_it_gave(tmp_path):
    Share(2, words([tmp_path], TINY, MOE), entry="tests.released_program").succeeds()
    numbers = json.loads((tmp_path / "numbers.json").read_text())
    for name, recorded in RECORDED["program"].items():
        assert numbers[name] == pytest.approx(recorded, rel=1e-9, abs=1e-15), name


@pytest.mark.parametrize("run", RECORDED["runs"], ids=operator.itemgetter("flags"))
def test_a_command_gives_the_run_that_it_gave_in_the_release(run):
    out = calm(run["ranks"], run["flags"])
    for line, recorded in zip(metrics(out), run["metrics"], strict=True):
        assert {name: line[name] for name in recorded} == pytest.approx(recorded, rel=1e-9, abs=0)
    assert vars(checkpoint.read_state(checkpoint.latest(out))) == run["state"]
    weights = checkpoint.read_tensors(checkpoint.latest(out), "model.")
    sums = {name: float(weight.abs().sum()) for name, weight in weights.items()}
    assert sums == pytest.approx(run["weight_sums"], rel=1e-9, abs=0)
    assert set(run["files"]) <= {str(path.relative_to(out)) for path in out.rglob("*")}
