"""The model is one that people can change."""

import dataclasses
import json
import math
import pstats
import re
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from torch import nn

import checkpoint
import model
import parallel
import support
from harness import (
    ENV,
    MOE,
    PATIENCE,
    ROOT,
    TINY,
    Share,
    assert_same_run,
    calm,
    edited,
    empty_batch,
    grad_of,
    metrics,
    n_parameters,
    on_meta,
    plan,
    quick,
    run,
    start,
    trainer,
    words,
)
from support.head_blocks import HeadInBlocks

ALL_AXES = "--tp 2 --pp 2 --ep 2"


def forget_models():
    support.outline.outline.cache_clear()
    support.outline.count_parameters.cache_clear()


@pytest.fixture(autouse=True)
def forget_the_outlines_of_edited_models():
    forget_models()
    yield
    forget_models()


def verify(ranks, *flags, **how):
    return Share(ranks, words(TINY, "--n-layer 2", *flags), entry="tools.verify", **how)


@pytest.mark.parametrize(
    ("title", "new_weight"),
    [
        ("A plain `nn` module", "layers.1.adapter.1.weight"),
        ("A shared expert", "layers.1.experts.shared.up"),
        ("A gate on attention, and another activation", "layers.1.attention.gate"),
        ("A z-loss and a soft cap", None),
    ],
)
def test_the_docs_small_edits_resume_in_another_layout(tmp_path, out, title, new_weight):
    source, flags = edited(tmp_path, title), f"{MOE} --n-layer 2"
    start(4, out, flags, ALL_AXES, "--stop-after 3", source=source).succeeds()
    start(2, out, flags, "--cp 2 --shard-weights", source=source).succeeds()
    start(0, tmp_path / "alone", flags, source=source).succeeds()
    assert_same_run(out, tmp_path / "alone", 1e-9)
    first, unedited = metrics(out)[0], metrics(calm(0, flags))[0]
    assert first["grad_norm"] != pytest.approx(unedited["grad_norm"], rel=1e-7)
    if new_weight:
        assert checkpoint.read_tensors(checkpoint.latest(out))[f"exp_avg.{new_weight}"].all()
        with_unedited_code = start(0, tmp_path / "new", flags, ["--init-from", out])
        assert re.search(
            r"layers\.0\.(adapter|experts\.shared|attention\.gate)",
            with_unedited_code.fails().error,
        )
    else:
        assert 1e-9 < abs(first["loss"] / unedited["loss"] - 1) < 1e-3  # the cap, and no z-loss
        assert first["z_loss"] == pytest.approx(math.log(259) ** 2, rel=0.1)


STOCK = """
from torch import nn
build, forward = model.Block.__init__, model.Block.forward
def new_build(self, setup, layer):
    build(self, setup, layer)
    self.linear, self.layer_norm = nn.Linear(16, 16), nn.LayerNorm(16)
    self.bare, self.scalar = nn.Parameter(torch.randn(16)), nn.Parameter(torch.tensor(0.5))
    self.places = nn.Embedding(8, 16)
    self.frozen = nn.Parameter(torch.randn(16, 16), requires_grad=False)
    self.register_buffer("projection", torch.randn(16))
def new_forward(self, x, batch):
    x = x + self.places(batch.positions)
    extra = self.layer_norm(self.linear(self.ffn_norm(x))) * self.bare * self.scalar
    return forward(self, x + (extra @ self.frozen) * self.projection / 10, batch)
model.Block.__init__, model.Block.forward = new_build, new_forward
"""


def apply(monkeypatch, patch):
    for name in "__init__", "forward":  # so that they are put back
        monkeypatch.setattr(model.Block, name, getattr(model.Block, name))
    exec(textwrap.dedent(patch), {"model": model, "torch": torch})


@pytest.mark.parametrize(
    "layout",
    [f"{MOE} {ALL_AXES} --dtype bfloat16", "--pp 2 --cp 2 --shard-weights --schedule zero-bubble"],
)
def test_stock_modules_and_bare_parameters_pass_verify(layout):
    assert "layers.1.scalar" in verify(4, layout, patch=STOCK).succeeds().output


@quick
def test_stock_parameters_start_as_pytorch_would_and_follow_the_seed(monkeypatch):
    apply(monkeypatch, STOCK)

    def weights(seed):
        net = model.Transformer(model.ModelConfig(9, 2, 2, 2, 16, 8), 8)
        net.initialize(seed, 0.02)
        return {shard.name: shard.param for shard in parallel.shards_of(net)}

    torch.manual_seed(0)
    first, again, other = weights(1), weights(1), weights(2)
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(0))
    assert all(torch.equal(first[name], again[name]) for name in first)
    for name in "layers.0.linear.weight", "layers.0.linear.bias", "layers.0.bare":
        assert not torch.equal(first[name], other[name])
        assert not torch.equal(first[name], first[name.replace("0", "1")])
    assert 0.24 < first["layers.0.linear.weight"].abs().max() <= 0.25  # uniform in 1/sqrt(16)
    assert (first["layers.1.layer_norm.weight"] == 1).all() and first["layers.1.scalar"] == 0.5


@quick
def test_stock_parameters_are_counted_clipped_and_trained_unless_frozen(monkeypatch):
    plain = n_parameters(plan(TINY).shape)
    apply(monkeypatch, STOCK)
    forget_models()
    assert n_parameters(plan(TINY).shape) == plain + 4 * (2 * 256 + 12 * 16 + 1)
    one = trainer()
    one.model.layers[0].requires_grad_(False)
    shards = parallel.shards_of(one.model)
    before = [shard.param.clone() for shard in shards]
    one.step()
    assert float(torch.cat([s.share.grad for s in shards]).norm()) == pytest.approx(0.1, 1e-4)
    for shard, old in zip(shards, before, strict=True):
        assert torch.equal(shard.param, old) != shard.param.requires_grad, shard.name


@quick
@pytest.mark.parametrize(
    ("owner", "addition", "named"),
    [
        ("Block", lambda self, s, _: setattr(self, "x", model.Norm(s, "twin")), "named twin"),
        ("SwiGLU", lambda self, *_: setattr(self, "x", nn.Linear(2, 2)), r"experts\.0\.x\.weight"),
        ("Transformer", lambda self, *_: setattr(self, "x", nn.Linear(2, 2)), r"x\.weight"),
    ],
)
def test_a_parameter_that_cannot_be_right_is_named_at_start_up(monkeypatch, owner, addition, named):
    build = getattr(model, owner).__init__

    def new_build(self, *args, **kwargs):
        build(self, *args, **kwargs)
        addition(self, *args)

    monkeypatch.setattr(getattr(model, owner), "__init__", new_build)
    with pytest.raises(support.errors.UsageError, match=named):
        on_meta(plan(TINY, MOE, "--ep 2", world=2), 0, 2)


def test_verify_names_a_stock_parameter_whose_work_every_rank_repeats():
    patch = """
        build, forward = model.SwiGLU.__init__, model.SwiGLU.forward
        def new_build(self, *args):
            build(self, *args)
            self.bias = torch.nn.Parameter(torch.zeros(16))
        model.SwiGLU.__init__ = new_build
        model.SwiGLU.forward = lambda self, x: forward(self, x) + self.bias
    """
    assert "gradient of layers.1.ffn.bias" in verify(2, "--tp 2", patch=patch).fails().error


@quick
@pytest.mark.parametrize("flags", ["--tie-embeddings", f"{MOE} --moe-aux-coef 0.5"])
def test_a_plain_backward_pass_gives_the_trainers_gradients(flags):
    one = trainer(flags, "--dropout 0 --grad-clip 0 --micro-batch-size 2")
    windows = one.loader.training(np.arange(8)).windows
    line = one.step()
    net = model.Transformer(one.model.cfg, 8, dtype=torch.float64, balance_coef=0.5)
    net.initialize(0, one.cfg.init_std)
    loss = net(windows[:, :-1], targets=windows[:, 1:])
    loss.backward()
    assert loss.item() == pytest.approx(line["loss"] + 0.5 * line.get("aux_loss", 0), rel=1e-12)
    for ours, theirs in zip(net.parameters(), one.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, grad_of(theirs), rtol=1e-9, atol=1e-14)
    assert not net(windows[:, :-1]).requires_grad


@quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_loss_in_blocks_is_pytorchs_cross_entropy(dtype):
    torch.manual_seed(0)
    net = model.Transformer(model.ModelConfig(4200, 1, 1, 1, 8, 8), 9, dtype=dtype)
    net.initialize(0, 1.0)
    head, x = net.layers[-1], torch.randn(2, 9, 8, dtype=dtype, requires_grad=True)
    targets = torch.randint(4200, (2, 9))
    targets[0, :5] = torch.tensor([0, 1023, 1024, 4199, -1])
    batch = dataclasses.replace(empty_batch(), targets=targets)
    logsumexp, target_logit = HeadInBlocks(head)(x, batch)
    ours, table = (logsumexp - target_logit)[targets >= 0].mean(), head.table
    theirs = nn.functional.cross_entropy((x @ table.T).mT, targets, ignore_index=-1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [x, table]) for loss in (ours, theirs)))


@quick
def test_layers_know_when_they_are_evaluated():
    one, seen = trainer("--eval-tokens 8"), []
    one.model.layers[1].ffn.register_forward_hook(lambda ffn, *_: seen.append(ffn.training))
    one.step(), one.evaluate(), one.step()
    assert seen == [True, False, True]


def test_a_number_that_one_stage_logs_in_some_steps_reaches_the_logs(out):
    patch = """
        def note(head, x, batch):
            if len(steps) in (2, 4):
                batch.log("late", torch.full(x.shape[:2], 3.0))
        steps = []
        before(train.Trainer, "step", lambda *_: steps.append(1))
        before(model.Head, "forward", note)
    """
    lines = metrics(run(2, out, "--pp 2 --recompute", patch=patch))
    assert [line.pop("late", None) for line in lines] == [None, 3, None, 3, None, None]
    assert lines == [pytest.approx(line, rel=1e-9) for line in metrics(calm(0, ""))]


@quick
@pytest.mark.parametrize("shape", [(), (1, 8, 16)])
def test_a_loss_that_is_not_one_value_for_each_position_is_refused(shape):
    batch = empty_batch()
    with pytest.raises(ValueError, match="mine"):
        batch.add_loss("mine", torch.ones(shape))


@quick
def test_a_new_field_of_the_model_does_not_stop_an_older_run(tmp_path, out):
    source = (ROOT / "model.py").read_text()
    field = "    norm_eps: float = 1e-5\n"
    (tmp_path / "model.py").write_text(source.replace(field, field + "    cap: float = 0.0\n"))
    run(0, out, MOE, "--stop-after 3")
    start(0, out, MOE, source=tmp_path).succeeds()
    assert_same_run(out, calm(0, MOE))
    assert json.loads((checkpoint.latest(out) / "manifest.json").read_text())["model"]["cap"] == 0
    run(0, out, MOE, "--steps 7")  # without the field, which was off


def test_a_layer_may_log_under_a_name_like_that_of_the_experts_load(out):
    patch = 'before(model.Head, "forward", lambda _, x, b: b.log("load.max", x[..., 0] * 0 + 3))'
    lines = metrics(run(0, out, MOE, patch=patch))
    assert [line.pop("load.max") for line in lines] == [3] * 6 and lines == metrics(calm(0, MOE))


def test_cprofile_gets_to_write_its_file(tmp_path, out):
    command = ["-m", "cProfile", "-o", tmp_path / "profile", ROOT / "train.py", "--out-dir", out]
    subprocess.run(words([sys.executable], command, TINY), env=ENV, check=True, timeout=PATIENCE)
    assert "loop" in {name for _, _, name in pstats.Stats(str(tmp_path / "profile")).stats}


SECTIONS = [
    text for text in (ROOT / "docs/tour.md").read_text().split("\n## ") if "Break it" in text
]


def break_as_the_tour_says(folder, section):
    pattern = r"Break it\.\*\* In (\S+), change\s`(.+?)`\sto\s`(.+?)`"
    name, old, new = re.search(pattern, section).groups()
    if name.startswith("support/"):
        shutil.copytree(ROOT / "support", folder / "support")
    source = (ROOT / name).read_text()
    assert source.count(old) == 1
    (folder / name).write_text(source.replace(old, new))


def test_the_tours_first_break_is_a_mean_of_means_which_is_right_for_equal_parts(tmp_path):
    break_as_the_tour_says(tmp_path, SECTIONS[0])
    verify(2, "--global-batch-size 16 --micro-batch-size 2", source=tmp_path).succeeds()


@pytest.mark.parametrize("section", SECTIONS, ids=lambda text: text.split(".")[0])
def test_verify_catches_each_break_that_the_tour_offers(tmp_path, section):
    ranks, flags = re.search(r"-m tools\.verify --ranks (\d)(.*)", section).groups()
    break_as_the_tour_says(tmp_path, section)
    if "out-mesh" in flags:
        flags = flags.replace("out-mesh", str(calm(4, "--tp 2 --pp 2 --vocab-size 256")))
    size = "--n-layer 4 --vocab-size 256 --global-batch-size 16"
    job = verify(0, size, flags, "--ranks", ranks, source=tmp_path).wait()
    (line,) = job.output.splitlines()
    assert job.code == 1 and re.search("is wrong at step|deadlock", line)
