"""Mixtures, stages, epochs and separate documents."""

import json
import random
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import checkpoint
import model
import parallel
import support
import train
from harness import (
    ROOT,
    TEXT,
    TINY,
    WITHOUT_DATA,
    Share,
    assert_same_run,
    calm,
    metrics,
    plan,
    quick,
    run,
    starts_of,
    windows_of,
    words,
    write_tokens,
)
from support.loader import Loader
from support.order import Dealer, Order
from tools import hf
from tools._common import tensor_counter


@pytest.fixture
def sources(tmp_path):
    """Each has tokens of its own. Returns a function that spells --mix."""
    texts = {"prose": TEXT, "code": TEXT.upper()[:1500], "textbooks": TEXT[::-1][:3000]}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    return lambda mix: "--mix " + ",".join(str(tmp_path / part) for part in mix.split(","))


def train_on(ranks, out, *flags):
    return Share(ranks, words(WITHOUT_DATA, "--n-layer 2", ["--out-dir", out], *flags))


def order_after(out, *flags):
    cfg, _, data = plan(WITHOUT_DATA, *flags)
    manifest = checkpoint.read_manifest(checkpoint.latest(out)) if out else None
    return Order(data.corpora, cfg.seq_len, manifest)


@quick
@pytest.mark.parametrize("n_sources", [1, 2, 7, 100])
def test_any_thousand_sequences_hold_each_source_within_a_few_of_its_share(n_sources):
    rng = random.Random(n_sources)
    weights = [rng.choice([0, 1, 3, 70, 999]) for _ in range(n_sources - 1)] + [5]
    dealer, first = Dealer([Fraction(w, sum(weights)) for w in weights]), 2**45
    dealt = np.array([dealer.deal(first + n) for n in range(3000)])
    for source, weight in enumerate(weights):
        running = np.cumsum(dealt[:, 0] == source)
        assert abs(running[1000:] - running[:-1000] - 1000 * weight / sum(weights)).max() < 3
        counts = range(*(dealer.count(n, source) for n in (first, first + 3000)))
        assert dealt[dealt[:, 0] == source, 1].tolist() == list(counts) and (weight or not counts)


def test_a_mixture_resumes_in_another_layout_and_has_a_curve_for_each_source(sources, out):
    mix = sources("prose=3,code=1")
    train_on(3, out, mix, "--stop-after 3 --steps 100").succeeds()
    train_on(2, out, sources("code=25,prose=75"), "--pp 2 --steps 100 --stop-after 6").succeeds()
    train_on(0, out.with_name("alone"), mix, "--steps 100 --stop-after 6").succeeds()
    assert_same_run(out, out.with_name("alone"), 1e-9)
    last = metrics(out)[-1]
    assert last["val_loss"] == pytest.approx(
        0.75 * last["val_loss/prose"] + 0.25 * last["val_loss/code"]
    )
    only_code = ["--data", out.with_name("code"), "--init-from", out]
    train_on(0, out.with_name("probe"), only_code, "--steps 0").succeeds()
    assert metrics(out.with_name("probe"))[0]["val_loss"] == pytest.approx(
        last["val_loss/code"], 1e-9
    )

    for other in sources("prose=1,code=1"), sources("prose=3"), f"--data {out.with_name('prose')}":
        assert "--branch-from" in train_on(0, out, other, "--steps 100").fails().error


@quick
def test_a_batch_has_the_windows_of_its_sources_and_none_repeats_within_an_epoch(sources):
    the_plan = plan(WITHOUT_DATA, sources("code=1,textbooks=1"))
    code, textbooks = the_plan.data.corpora
    n = len(code.train.windows)
    windows = (
        Loader(the_plan.cfg, the_plan.data, checkpoint.Ranks())
        .training(np.arange(2 * n))
        .windows.tolist()
    )
    assert sorted(windows[::2]) == sorted(windows_of(code.train, range(n), 8).tolist())
    assert (
        windows[1] in windows_of(textbooks.train, range(len(textbooks.train.windows)), 8).tolist()
    )


@quick
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--mix a=1,b", "b, with no weight"),
        ("--mix a=1,b=", "no weight"),
        ("--mix a=-1,b=2", "a=-1"),
        ("--mix a=nan", "a=nan"),
        ("--mix a=0", "above 0"),
        ("--mix x/a=1,y/a/=1", "two sources named a"),
        ("--mix a=1,nowhere=1", "nowhere"),
        ("--mix a=1,gpt2.bin=1", "another tokenizer"),
        ("--mix a=1 --data a", "--data"),
        ("--mix a=1 --val-data a", "--val-data"),
        ("--mix a=1 --epochs 1", "--mix"),
        ("--steps 1 --epochs 1", "--steps"),
        ("--data a --mask-documents", "end-of-text"),
    ],
)
def test_bad_input_is_refused_by_its_cause(tmp_path, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text(TEXT)
    write_tokens(tmp_path / "gpt2", "llm.c 1", range(999))
    with pytest.raises(support.errors.UsageError, match=named):
        plan(flags)


# --- Stages --------------------------------------------------------------------------------------


def test_a_source_that_stays_or_returns_goes_on_where_it_stood(sources, tmp_path):
    trunk, second, third = (tmp_path / name for name in ("trunk", "second", "third"))
    alone = ["--data", tmp_path / "prose"]
    train_on(0, trunk, alone, "--steps 2").succeeds()
    train_on(0, second, sources("prose=1,code=3"), ["--branch-from", trunk], "--steps 4").succeeds()
    train_on(0, third, sources("code=1"), ["--branch-from", second], "--steps 5").succeeds()

    def windows(order, samples, source=0):
        found, numbers = order.locate(np.array(samples), seed=0)
        return numbers[found == source].tolist()

    read = windows(order_after(None, alone), range(16))
    read += windows(order_after(second, sources("prose=1,code=3")), range(16, 32), source=1)
    read += windows(order_after(third, alone), range(40, 50))
    assert read == windows(order_after(None, alone), range(30))

    branch = plan(WITHOUT_DATA, "--n-layer 2", alone, ["--branch-from", third])
    trainer = train.Trainer(*branch, parallel.Mesh())
    trainer.start(support.parents.peek(third))
    assert windows(trainer.loader.order, range(40, 50)) == read[-10:]

    before, longer = order_after(trunk, alone), order_after(trunk, alone, "--seq-len 16")
    assert float(longer.epochs(0, 16)) == pytest.approx(float(before.epochs(0, 16)), abs=0.004)
    assert longer.epochs(0, 16) > 0


def test_the_recipe_runs_and_its_branches_resume_in_another_layout(sources, tmp_path):
    recipe = re.search(
        r"```sh\n(.*?)tensorboard", (ROOT / "docs/experiments.md").read_text(), re.S
    )[1]
    recipe = re.sub(r"(steps|every) (\d+)00", r"\1 \2", recipe.replace("\\\n", ""))
    recipe = recipe.replace("00400", "00004").replace("--seq-len 256", "--seq-len 16")
    recipe = re.sub(r"(?<=[ ,])(runs|prose|code|textbooks)", rf"{tmp_path}/\1", recipe)
    commands = [line.removeprefix("python train.py") for line in recipe.splitlines()]
    for command in commands:
        output = train_on(0, "unused", command).succeeds().output
    assert all(f"changed {flag}" in output for flag in ("--seq-len 8 -> 16", "--rope-theta"))

    trunk, cool, long = (tmp_path / "runs" / name for name in ("trunk", "cool-down", "long"))
    curves = EventMultiplexer().AddRunsFromDirectory(str(trunk.parent)).Reload()
    steps = {run: [p.step for p in curves.Scalars(run, "val/loss/code")] for run in curves.Runs()}
    assert sorted(steps.values()) == [[2, 4, 6, 8, 10], [4, 6], [6, 7]]
    manifest = checkpoint.read_manifest(checkpoint.latest(long))
    assert (manifest["updates"], manifest["model"]["rope_theta"]) == (7, 1e5)

    again = ["--out-dir", tmp_path / "again"]
    train_on(2, "unused", commands[1], again, "--stop-after 5 --cp 2").succeeds()
    train_on(2, "unused", re.sub(r"--branch-from \S+", "", commands[1]), again, "--pp 2").succeeds()
    assert_same_run(tmp_path / "again", cool, 1e-9)
    Share(2, words(WITHOUT_DATA, "--n-layer 2", commands[2]), entry="tools.verify").succeeds()
    for change in "--seq-len 8", "--rope-theta 5":
        assert (
            change.split()[0] in train_on(0, long, commands[2], change, "--steps 8").fails().error
        )


def test_init_from_may_change_the_rotary_base_and_the_export_has_it(out, tmp_path):
    hf.export_model(calm(0), tmp_path / "theirs")
    path = tmp_path / "theirs/config.json"
    config = json.loads(path.read_text())
    rope = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    path.write_text(json.dumps(config | {"rope_parameters": rope, "pad_token_id": 7}))
    hf.import_model(str(tmp_path / "theirs"), tmp_path / "base")
    run(0, out, ["--init-from", tmp_path / "base"], "--rope-theta 50 --steps 0")
    assert metrics(out)[0]["val_loss"] != pytest.approx(metrics(calm(0))[-1]["val_loss"], 1e-6)
    hf.export_model(out, tmp_path / "back")
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert (
        config["rope_parameters"]["rope_theta"],
        config["rope_theta"],
        config["pad_token_id"],
    ) == (50, 50, 7)


# --- Epochs --------------------------------------------------------------------------------------


def test_epochs_are_rounded_up_to_steps_and_count_what_earlier_launches_read(out, tmp_path):
    flags = TINY.replace("--steps 6", "")
    n = len(plan(TINY).data.corpora[0].train.windows)
    assert plan(flags, "--epochs 2.5").cfg.steps == -(-5 * n // 16)
    (tmp_path / "run.toml").write_text("steps = 3")
    assert plan(flags, ["--config", tmp_path / "run.toml"], "--epochs 8").cfg.steps == n

    for more in "--stop-after 2", "--global-batch-size 16", "--global-batch-size 16":
        Share(0, words(flags, "--epochs 0.1", ["--out-dir", out], more)).succeeds()
    assert 0 <= checkpoint.read_state(checkpoint.latest(out)).consumed_train_samples - 0.1 * n < 16


# --- Documents -----------------------------------------------------------------------------------


@quick
def test_attention_within_documents_is_masked_attention_in_less_memory():
    q, k, v = (
        torch.randn(2, heads, 96, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)
    )
    starts, results, kept = [[1, 40, 41, 95], []], [], []
    document = (
        torch.zeros(2, 96)
        .index_put((torch.tensor(0), torch.tensor(starts[0])), torch.ones(4))
        .cumsum(1)
    )
    mask = (document[:, None, :, None] == document[:, None, None, :]).tril()
    for edges in [], starts:
        with tensor_counter.counting("cpu") as memory:
            y = model.attention_in_documents(q, k, v, edges)
        kept.append(memory.live)
    for z in y, torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True):
        results.append([z, *torch.autograd.grad(z.square().sum(), (q, k, v))])
    torch.testing.assert_close(*results)
    assert kept[1] < kept[0]


def test_text_is_cut_after_its_end_of_text_token_in_every_layout(tmp_path):
    tokens = np.where(np.arange(900) % 5 == 2, 50256, np.arange(900))
    flags = words(
        TINY,
        ["--data", write_tokens(tmp_path / "a", "llm.c 1", tokens)],
        "--vocab-size 50257 --n-layer 2",
    )
    assert starts_of(plan(flags).data.corpora[0].train, [0, 1], 8) == [[], []]
    assert starts_of(plan(flags, "--mask-documents").data.corpora[0].train, [0, 1], 8) == [[3], [5]]
    Share(2, words(flags, "--mask-documents --cp 2 --n-embd 8"), entry="tools.verify").succeeds()
