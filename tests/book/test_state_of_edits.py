"""What an edit adds (buffers, optimizer state, carried tensors, frozen weights) is the same in
every layout and after a resume, or else an error that names it."""

import json
import math
import re
import shutil

import pytest
import torch
import torch.nn.functional as F

import checkpoint
import model
import parallel
import support
from harness import (
    MOE,
    ROOT,
    SCRATCH,
    TINY,
    Share,
    assert_same_run,
    calm,
    edited,
    empty_batch,
    grad_of,
    metrics,
    plan,
    quick,
    run,
    soak,
    start,
    trainer,
    words,
)
from tools._common import tensor_counter

BALANCING, LORA = "Balancing experts without a loss", "LoRA on an imported model"
OPTIMIZER = "Another optimizer, and an average of the weights"
SMALL = "--n-layer 2 --global-batch-size 4"


def verify_all(source, *flags, patch=None):
    return Share(0, words(TINY, SMALL, "--all", *flags), patch, "tools.verify", source).wait()


def tool(name, source, *argv):
    return Share(0, words(*argv), entry=f"tools.{name}", source=source)


def tensors(out):
    return checkpoint.read_tensors(checkpoint.latest(out))


# --- tools.verify --all --------------------------------------------------------------------------


@pytest.mark.parametrize(
    "title",
    [
        "A value residual",
        *(pytest.param(x, marks=soak) for x in (BALANCING, "A sliding window", LORA)),
    ],
)
def test_verify_all_passes_the_docs_edits(tmp_path, title):
    flags = ["--init-from", calm(0, SMALL)] if title == LORA else []
    layers = "--n-layer 4" if title == "A value residual" else ""  # which interleaving needs
    job = verify_all(edited(tmp_path, title), flags, layers).succeeds()
    assert layers == "" or "cannot take" not in job.output


FAULTS = {
    "a window from local positions": (
        """\
-        y = parallel.context_parallel_attention(q, k, v, mesh.cp, attend)
+        distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
+        y = F.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < 4))
""",
        "--cp 2",
        "forward pass",
    ),
    "a bias from a rank's own load": (
        """\
         self.setup, self.layer = setup, layer
+        self.register_buffer("bias", torch.zeros(cfg.n_expert))
--- train.py
             self.optimizer.step(lr)  # AdamW, on this rank's shares of the weights
+            for name, bias in self.model.saved_buffers().items():
+                layer = self.model.named_layers[name.removesuffix(".ffn.bias")]
+                load = sum(batch.reports[layer][0][1] for batch in batches)
+                bias += 0.001 * (load.mean() - load).sign()
""",
        "--ep 2",
        "the buffer layers.1.ffn.bias",
    ),
    "a counter in a plain attribute": (
        """\
--- train.py
             self.optimizer.step(lr)  # AdamW, on this rank's shares of the weights
+            self.model.layers[-1].steps_seen = getattr(self.model.layers[-1], "steps_seen", 0) + 1
""",
        "",
        "head.steps_seen differs after a resume",
    ),
    "Adafactor on the shares": (
        """\
--- support/optimizers.py
-TORCH_OPTIMIZER: Any = None
+TORCH_OPTIMIZER = torch.optim.Adafactor
""",
        "--shard-weights",
        "the updated embedding",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_all_fails_on_a_faulty_edit_with_a_command_that_repeats_it(tmp_path, fault):
    diff, flag, named = FAULTS[fault]
    source = edited(tmp_path, diff=diff)
    only_that_layout = f"""
        from tools.verify._all import _LAYOUTS, cli
        _LAYOUTS[:] = [next(x for x in _LAYOUTS if {flag!r} in " ".join(cli.as_flags(x[1])))]
    """
    job = verify_all(source, patch=only_that_layout)
    failures = re.findall(r"(?s)FAILED(.*?)repeat: python -m \S+ (.*?)\n", job.output)
    report, flags = next(failure for failure in failures if flag in failure[1])
    assert job.code == 1 and named in report, job.output
    assert named in Share(0, flags.split(), entry="tools.verify", source=source).fails().error


def test_verify_names_an_optimizer_or_an_average_that_no_checkpoint_holds(tmp_path):
    patch = f"""
        import tempfile
        tempfile.tempdir = {str(tmp_path)!r}
        def average(optimizer, _):
            for share in optimizer.shares:
                kept = vars(optimizer).setdefault("averages", {{}})
                kept.setdefault(share.shard.name, share.weights.clone()).lerp_(share.weights, 0.1)
        before(support.optimizers.Optimizer, "step", average)
    """
    job = Share(2, words(TINY, SMALL), patch, "tools.verify").fails()
    assert re.search(r"optimizer\.averages.* differs after a resume", job.error)
    assert not list(tmp_path.iterdir())


# --- Buffers and optimizer state -----------------------------------------------------------------

ODD_BUFFERS = """
    def add_buffers(block, setup, layer, build=model.Block.__init__):
        build(block, setup, layer)
        block.register_buffer("count", torch.tensor(2**40 + layer))
        block.register_buffer("flags", torch.zeros(3, dtype=torch.bool))
        block.register_buffer("mask", torch.full((2, 3), -torch.inf).triu(1).T)
    def update(trainer):
        for block in trainer.model.layers:
            if isinstance(block, model.Block):
                block.count += 1
                block.flags[trainer.state.step % 3] ^= True
    model.Block.__init__ = add_buffers
    before(train.Trainer, "step", update)
"""


@quick
def test_buffers_of_any_dtype_survive_a_resume_in_another_layout(out):
    run(2, out, SMALL, "--pp 2 --dtype float32 --stop-after 2", patch=ODD_BUFFERS)
    run(2, out, SMALL, "--shard-weights --dtype float32 --steps 5", patch=ODD_BUFFERS)
    saved = tensors(out)
    assert saved["buffer.layers.1.count"].item() == 2**40 + 1 + 5
    assert saved["buffer.layers.0.flags"].tolist() == [False, False, True]
    assert torch.equal(saved["buffer.layers.0.mask"], torch.full((2, 3), -torch.inf).triu(1).T)
    assert "layers.0.count" in start(0, out, SMALL, "--steps 7").fails().error  # unedited code


def test_a_released_checkpoint_resumes_in_a_model_that_had_buffers_all_along(out):
    fixture = ROOT / "tests/fixtures/format_1"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    expected = json.loads((fixture / "expected.json").read_text())
    run(0, out, expected["flags"], patch=ODD_BUFFERS)
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected["losses"], rel=1e-5)


def test_a_format_3_checkpoint_still_loads_and_resumes(tmp_path, out):
    """It has buffers in three dtypes, NAdam's scalars, an average, and a frozen embedding."""
    fixture = ROOT / "tests/fixtures/format_3"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    expected = json.loads((fixture / "expected.json").read_text())
    sums = {
        name: float(x.double().nan_to_num(0, 0, 0).abs().sum()) for name, x in tensors(out).items()
    }
    assert sums == pytest.approx(expected["sums"], rel=1e-12)
    source = edited(tmp_path, OPTIMIZER)
    start(0, out, expected["flags"], patch=FORMAT_3, source=source).succeeds()
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected["losses"], rel=1e-5)


FORMAT_3 = f"""{ODD_BUFFERS}
    before(model.Embedding, "__init__", lambda _, __, table: table.requires_grad_(False))
"""


@quick
def test_a_buffer_that_differs_between_replicas_stops_the_run_at_once(out):
    patch = f"{ODD_BUFFERS}\n    before(model.Block, 'forward', lambda b, *_: b.count.add_(RANK))"
    job = start(2, out, SMALL, patch=patch).fails()
    assert "layers.0.count" in job.error and not checkpoint.latest(out) and len(metrics(out)) == 1


def test_every_tool_loads_a_buffer_and_export_refuses_it(tmp_path, out):
    source, result = edited(tmp_path, BALANCING), tmp_path / "result.json"
    (source / "train.py").write_text((source / "train.py").read_text().replace("0.001 *", "0.3 *"))
    (text := tmp_path / "val.txt").write_text((SCRATCH / "text.txt").read_text()[:89])
    start(2, out, MOE, SMALL, "--ep 2", ["--val-data", text], source=source).succeeds()
    assert tensors(out)["buffer.layers.0.ffn.bias"].any()
    tool("evaluate", source, [out, "--data", text, "--json", result]).succeeds()
    assert json.loads(result.read_text())["loss"] == pytest.approx(
        metrics(out)[-1]["val_loss"], 1e-9
    )
    export = tool("hf", source, ["export", out, tmp_path / "hf"]).fails()
    assert "layers.0.ffn.bias" in export.output and not (tmp_path / "hf").exists()


def test_nadam_and_an_average_resume_in_another_layout(tmp_path, out):
    source = edited(tmp_path, OPTIMIZER)
    start(2, out, SMALL, "--shard-weights --stop-after 3", source=source).succeeds()
    assert "NAdam" in start(0, out, SMALL).fails().error  # with the unedited code
    start(2, out, SMALL, "--pp 2", source=source).succeeds()
    start(0, tmp_path / "alone", SMALL, source=source).succeeds()
    assert_same_run(out, tmp_path / "alone", 1e-9)
    assert tensors(out)["scalar:step.embedding"] == 6 and "average.head" in tensors(out)
    assert metrics(out)[-1]["val_loss"] < metrics(out)[0]["loss"] - 0.5


# --- Tensors for later layers --------------------------------------------------------------------

U_NET = """
    def forward(block, x, batch, plain=model.Block.forward):
        number = int(block.ffn_norm.gain.shard.name.split(".")[1])
        if number < 2:
            batch.carry[f"skip{number}"] = x[..., :5].float() if number else x
            batch.carry["ids"] = (x[..., 0] > 0).long()
        elif number == 2:
            x = x * (1 + batch.carry.pop("skip1").mean(-1, keepdim=True).detach().round())
        else:
            x = x + batch.carry.pop("skip0") * batch.carry["ids"][..., None]
        return plain(block, x, batch)
    model.Block.forward = forward
"""


@pytest.mark.parametrize(
    "layout", ["--pp 4 --schedule zero-bubble --recompute", "--pp 2 --tp 2 --schedule interleaved"]
)
def test_carried_tensors_of_any_shape_and_dtype_cross_stages(layout):
    Share(4, words(TINY, layout), U_NET, "tools.verify").succeeds()


@quick
@pytest.mark.parametrize("flags", ["", "--recompute"])
def test_a_carried_tensor_gets_the_gradient_that_plain_autograd_gives(monkeypatch, flags):
    def forward(block, x, batch, plain=model.Block.forward):
        return plain(block, x * batch.carry.setdefault("x0", x).cos(), batch)

    monkeypatch.setattr(model.Block, "forward", forward)
    one = trainer(flags, "--dropout 0 --grad-clip 0")
    windows = one.loader.training(torch.arange(8).numpy()).windows
    net = model.Transformer(one.model.cfg, 8, dtype=torch.float64)
    net.initialize(0, one.cfg.init_std)
    one.step(), net(windows[:, :-1], targets=windows[:, 1:]).backward()
    for ours, theirs in zip(net.parameters(), one.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, grad_of(theirs), rtol=1e-9, atol=1e-14)


@quick
@pytest.mark.parametrize("owner", [model, model.Block, None], ids=["a module", "a class", "batch"])
def test_a_tensor_with_a_graph_that_goes_another_way_is_refused(out, monkeypatch, owner):
    def forward(block, x, batch, plain=model.Block.forward):
        if block.attention_norm.gain.shard.name.startswith("layers.0."):
            monkeypatch.setattr(owner or batch, "smuggled", 2 * x, raising=False)
        return plain(block, x + (owner or batch).smuggled, batch)

    monkeypatch.setattr(model.Block, "forward", forward)
    with pytest.raises(support.errors.UsageError, match=r"layers\.1 uses .*batch\.carry"):
        support.same_run.describe(plan(TINY))


@quick
def test_a_tensor_that_a_layer_keeps_for_itself_is_no_error(monkeypatch):
    def forward(block, x, batch, plain=model.Block.forward):
        block.last = plain(block, x, batch)
        return block.last

    expected = trainer("--recompute --micro-batch-size 4").step()
    monkeypatch.setattr(model.Block, "forward", forward)
    assert trainer("--recompute --micro-batch-size 4").step() == expected


def test_a_carry_that_changes_between_micro_batches_is_refused(out):
    patch = """
        calls = []
        def grow(block, x, batch):
            calls.append(None)
            batch.carry["growing"] = x.new_zeros(len(calls))
        before(model.Block, "forward", grow)
    """
    job = start(2, out, SMALL, "--pp 2", patch=patch).fails()
    assert "growing" in job.error


def test_a_block_that_ends_in_a_linear_crosses_stages_in_bfloat16():
    patch = """
        def build(block, *args, plain=model.Block.__init__):
            plain(block, *args)
            block.last = torch.nn.Linear(16, 16)
        model.Block.__init__ = build
        model.Block.forward = lambda b, x, batch, f=model.Block.forward: b.last(f(b, x, batch))
    """
    Share(2, words(TINY, SMALL, "--pp 2 --dtype bfloat16"), patch, "tools.verify").succeeds()


# --- Frozen and new weights ----------------------------------------------------------------------


def test_lora_starts_as_its_base_and_has_state_only_for_what_it_trains(tmp_path, out):
    source, base = edited(tmp_path, LORA), calm(0, SMALL)
    flags = [SMALL, ["--init-from", base]]
    job = start(4, out, *flags, "--pp 2 --schedule zero-bubble --stop-after 3", source=source)
    assert "attention.lora_b" in job.succeeds().output
    start(2, out, *flags, "--shard-weights", source=source).succeeds()
    start(0, tmp_path / "alone", *flags, source=source).succeeds()
    assert_same_run(out, tmp_path / "alone", 1e-9)
    assert metrics(out)[0]["val_loss"] == pytest.approx(metrics(base)[-1]["val_loss"], rel=1e-9)
    old = tensors(base)
    for name, tensor in tensors(out).items():
        assert tensor.any() if "lora" in name else torch.equal(tensor, old[name]), name
        assert "lora" in name or name.startswith("model.")

    resumed = shutil.copytree(base, tmp_path / "resumed")
    assert "lora" in start(0, resumed, SMALL, "--steps 7", source=source).fails().error

    result = tmp_path / "plan.json"
    llama = ["--config", ROOT / "configs/llama_8b.toml", "--json", result]
    tool("plan", source, llama, "--n-layer 2 --gpu H100 --ranks 4 --global-batch-size 4").succeeds()
    (layout,) = json.loads(result.read_text())
    trained = 2 * 2 * 4 * 4096
    assert (layout["stages"][0]["optimizer"], layout["stages"][0]["gradients"]) == (
        2 * trained,
        4 * trained,
    )
    assert layout["bytes_per_step"]["dp"] == 2 * 3 * 4 * trained


def test_a_weight_that_is_frozen_for_a_while_keeps_its_value_and_its_state(out):
    freeze = 'before(model.Embedding, "__init__", lambda _, __, table: table.requires_grad_(False))'
    first = tensors(run(0, out, SMALL, "--stop-after 2"))
    second = tensors(run(2, out, SMALL, "--stop-after 4", patch=freeze))
    third = tensors(run(2, out, SMALL))
    for name in "model.embedding", "exp_avg.embedding", "exp_avg_sq.embedding":
        assert torch.equal(first[name], second[name]) and not torch.equal(first[name], third[name])


# --- The head, and smaller things ----------------------------------------------------------------


@quick
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_an_edit_of_the_logits_reaches_the_loss_in_little_memory(monkeypatch, dtype):
    def capped(head, x, batch, plain=model.Head.logits):
        return torch.tanh(plain(head, x, batch) * head.norm.gain[0])

    monkeypatch.setattr(model.Head, "logits", capped)
    net = model.Transformer(model.ModelConfig(50304, 1, 1, 1, 2, 2), 128, dtype=dtype)
    net.initialize(0, 1.0)
    tokens = torch.randint(50304, (2, 128), generator=torch.Generator().manual_seed(0))
    with tensor_counter.counting("cpu") as memory:
        loss = net(tokens, targets=tokens)
        loss.backward()
    assert memory.peak < 2 * tokens.numel() * 50304
    assert loss.item() == pytest.approx(
        F.cross_entropy(net(tokens).double().mT, tokens).item(), 1e-5
    )

    def whole(head, x, batch):
        return parallel.softmax_stats(head.logits(x, batch), batch.targets)

    if dtype == torch.float64:
        monkeypatch.setattr(model, "stats_in_blocks", whole)
        expected = torch.autograd.grad(net(tokens, targets=tokens), list(net.parameters()))
        torch.testing.assert_close([param.grad for param in net.parameters()], list(expected))


@quick
@pytest.mark.parametrize("touch", [torch.Tensor.zero_, lambda p: p.data.mul_(2), torch.norm, repr])
def test_touching_a_freed_parameter_is_an_error_and_no_crash(touch):
    one = trainer("--shard-weights")
    one.step()
    param = one.model.layers[1].attention.query
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"share\.weights"):
        touch(param)
    assert param.shape == (16, 16) and one.step()["loss"] > 0


@pytest.mark.parametrize(("ranks", "dtype"), [(0, "bfloat16"), (2, "float32"), (2, "bfloat16")])
def test_a_change_to_a_parameter_between_steps_takes_effect_or_is_an_error(out, ranks, dtype):
    patch = """
        def silence(trainer):
            trainer.model.layers[-1].table.data.zero_()
        before(train.Trainer, "step", silence, call=2)
    """
    job = start(ranks, out, f"--dtype {dtype} --steps 2 --eval-every 0", patch=patch)
    if (ranks, dtype) == (2, "bfloat16"):  # no rank has all of it in float32
        assert "share.weights" in job.fails().error
    else:
        job.succeeds()
        assert metrics(out)[1]["loss"] == pytest.approx(math.log(259))


@quick
@pytest.mark.parametrize("name", ["grad_norm", "lr", "step", "loss", "val_loss"])
def test_a_layer_cannot_log_under_a_name_of_the_trainers(name):
    batch = empty_batch()
    with pytest.raises(ValueError, match=name):
        batch.log(name, torch.ones(1, 8))
