"""A checkpoint knows what its model computes, and start-up refuses edits that no run can repeat."""

import json
import random
import re
import shutil
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import checkpoint
import model
from harness import (
    MOE,
    ROOT,
    SCRATCH,
    TINY,
    WITHOUT_DATA,
    Share,
    calm,
    contents,
    edited,
    metrics,
    quick,
    start,
    words,
    write_chat,
)
from model import ModelConfig
from support import miniatures, probe
from support.errors import UsageError
from support.manifests import read_shape
from support.model_checks import check_model
from tools._common.loading import load_model
from tools.hf import _oracle


def bare(out, *flags, ranks=0):
    """A launch that has forgotten TINY."""
    return Share(ranks, words(["--out-dir", out], *flags))


# --- Runs and tools, with an edited model.py -----------------------------------------------------

GELU = "-        return F.silu(gate) * up\n+        return F.gelu(gate) * up\n"
REFACTORED = """\
-        return F.silu(gate) * up
+        # The same function.
+        return up * gate / (1 + (-gate).exp())
@@
-        return F.rms_norm(x.to(gain.dtype), gain.shape, gain, self.eps).to(self.dtype)
+        return (x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * gain).to(self.dtype)
@@
-        stats = self.stats(x, batch)
+        batch.log("size", x.square().mean(-1))
+        stats = parallel.softmax_stats(self.logits(x, batch), batch.targets - self.first)
"""


def users_of(out, source):
    """All that reads a run with the code at `source`, each as it ended."""
    commands = [
        ("train", [*TINY.split(), "--steps", 7, "--out-dir", out]),
        ("tools.sample", [out, "--max-tokens", 1]),
        ("tools.evaluate", [out, "--data", SCRATCH / "text.txt"]),
    ]
    return [Share(0, words(argv), entry=entry, source=source).wait() for entry, argv in commands]


def test_other_code_is_refused_with_the_copy_that_fits_and_a_branch_may_change_it(out, tmp_path):
    before = contents(shutil.copytree(calm(0), out))
    source = edited(tmp_path, diff=GELU)
    copy = checkpoint.latest(out) / "model.py"
    for job in users_of(out, source):
        assert job.code == 2 and str(copy) in job.output and "--branch-from" in job.output
    assert contents(out) == before and copy.read_bytes() == (ROOT / "model.py").read_bytes()
    for flag in "--branch-from", "--init-from":
        start(0, tmp_path / flag, [flag, out], "--steps 7", source=source).succeeds()
    export = words(["export", tmp_path / "--init-from", tmp_path / "theirs"])
    job = Share(0, export, entry="tools.hf", source=source).fails()
    assert "transformers" in job.output and not (tmp_path / "theirs").exists()


ACROSS_DOCUMENTS = """\
-        return attention_in_documents(q, k, v, batch.document_starts)
+        return causal_attention(q, k, v)
"""
WITH_PADDING = """\
-        total = values.flatten().where(real.flatten(), 0).sum(dtype=dtype)
+        total = values.sum(dtype=dtype)
"""


@pytest.mark.parametrize("diff", [ACROSS_DOCUMENTS, WITH_PADDING], ids=["documents", "padding"])
def test_an_edit_that_only_packed_data_meets_is_refused_only_there(out, tmp_path, diff):
    source, chat = edited(tmp_path, diff=diff), write_chat(tmp_path / "chat/a.npy", [3, 4] * 40)
    start(0, shutil.copytree(calm(0, MOE), tmp_path / "text"), MOE, source=source).succeeds()
    bare(out, WITHOUT_DATA, MOE, ["--data", chat], "--stop-after 1").succeeds()
    for entry, argv in ("train", ["--out-dir", out]), ("tools.evaluate", [out, "--data", chat]):
        job = Share(0, words(argv), entry=entry, source=source).wait()
        assert job.code == 2 and str(checkpoint.latest(out) / "model.py") in job.output
    bare(out).succeeds()


def test_a_refactoring_is_not_refused(out, tmp_path):
    file = edited(tmp_path, diff=REFACTORED) / "model.py"
    classes = r"\b(Norm|Attention|SwiGLU|FeedForward|Expert|MixtureOfExperts|Embedding)\b"
    file.write_text(re.sub(classes, r"My\1", file.read_text()))
    jobs = users_of(shutil.copytree(calm(0), out), file.parent)
    assert [job.code for job in jobs] == [0, 0, 0], [job.output for job in jobs]


@pytest.mark.parametrize(
    "title",
    [
        "A plain `nn` module",
        "A shared expert",
        "A gate on attention, and another activation",
        "A value residual",
        "A sliding window",
        "A z-loss and a soft cap",
        "Balancing experts without a loss",
        "LoRA on an imported model",
    ],
)
def test_each_edit_of_the_docs_passes_start_up_and_changes_the_probe(tmp_path, title):
    patch = f"""
        from support import model_checks, probe
        old = checkpoint.read_manifest({str(checkpoint.latest(calm(0, MOE)))!r})
        shape = model.ModelConfig(**old["model"])
        for packed in True, False:
            model_checks.check_model(shape, 8, 0.1, packed)
            new = probe.probe(shape, 8, 0.1, packed)
            assert all(entry["numbers"] for entry in new["miniatures"])
        os._exit(0 if probe.agree(old["probe"], new) else 7)
    """
    assert start(0, "unused", patch=patch, source=edited(tmp_path, title)).wait().code == 7


def test_an_edit_that_the_probe_cannot_see_is_named(out, tmp_path):
    unseen = """\
-        return F.silu(gate) * up
+        return (F.silu(gate) * up).clamp(max=1e30)
"""
    copy = checkpoint.latest(shutil.copytree(calm(0), out)) / "model.py"
    assert str(copy) not in start(0, out).succeeds().output
    resumed, *tools = users_of(out, edited(tmp_path, diff=unseen))
    assert "model.py" in resumed.succeeds().output
    assert [job.succeeds().output.count("model.py") for job in tools] == [0, 0]  # saved since
    job = Share(0, words([out, "--max-tokens", 1]), entry="tools.sample").succeeds()
    assert str(checkpoint.latest(out) / "model.py") in job.output


GATE = """\
     qk_norm: bool = False
+    gated: bool = False
@@
         self.ffn_norm = Norm(setup, f"{name}.ffn_norm")
+        if cfg.gated:
+            self.gate = nn.Parameter(torch.ones(cfg.n_embd))
--- support/config.py
+    gated: bool = _flag(False, "an added feature")
     def dp(self, world: int) -> int:
"""


def test_a_field_that_was_off_may_be_switched_on_by_a_fine_tune_or_taken_out(out, tmp_path):
    source = edited(tmp_path, diff=GATE)
    start(0, out, "--steps 2", source=source).succeeds()
    tuned = tmp_path / "tuned"
    start(0, tuned, ["--init-from", out], "--gated --steps 0", source=source).succeeds()
    weights = checkpoint.read_tensors(tuned)
    assert (weights["model.layers.0.gate"] == 1).all()
    assert weights["model.head"].equal(checkpoint.read_tensors(out)["model.head"])

    assert load_model(out).cfg == load_model(calm(0)).cfg
    with pytest.raises(UsageError, match="gated"):
        load_model(tuned)


def test_learned_positions_load_at_the_length_that_they_were_trained_with(out):
    patch = """
        def build(block, setup, layer, plain=model.Block.__init__):
            plain(block, setup, layer)
            block.places = torch.nn.Embedding(setup.seq_len, setup.cfg.n_embd)
        model.Block.__init__ = build
    """
    start(0, out, "--steps 1", patch=patch).succeeds()
    Share(0, words([out, "--max-tokens", 1]), patch, "tools.sample").succeeds()


@quick
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_loads_and_is_checked_without_gradients(monkeypatch, mode):
    path = checkpoint.latest(calm(0))
    with mode():
        assert load_model(path)(torch.zeros(1, 8, dtype=torch.int64)).isfinite().all()
        probe.check_code(path, checkpoint.read_manifest(path))


@quick
def test_the_probe_is_the_same_in_every_layout_and_dtype():
    runs = calm(0, MOE), calm(2, f"{MOE} --pp 2 --dtype float32")
    first, second = (checkpoint.read_manifest(checkpoint.latest(x))["probe"] for x in runs)
    assert probe.agree(first, second)


# --- What the probe sees -------------------------------------------------------------------------

SHAPE = ModelConfig(1024, 2, 8, 2, 32, 128, head_width=64)
LLAMA_8B = ModelConfig(128256, 32, 32, 8, 4096, 14336)


def saved(folder, shape=SHAPE, seq_len=16, **inputs):
    """As much of a checkpoint as the probe reads, taken with the code as it is now."""
    (folder / "model.py").write_bytes(probe.SOURCE)
    record = probe.probe(shape, seq_len, 0.0, **inputs)
    probe.measure.cache_clear()  # the code is about to change
    files = {"model.py": {"crc32": zlib.crc32(probe.SOURCE)}}
    return folder, json.loads(json.dumps({"model": vars(shape), "probe": record, "files": files}))


def edit(monkeypatch, method, change):
    """Put `change(result, *arguments)` in place of the result of a method of model.py."""
    *path, name = method.split(".")
    owner = getattr(model, path[0]) if path else model
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: change(plain(*args, **named), *args))


def from_index(first, x, dim=-1):
    """True from this index on, along one dimension of x."""
    return (torch.arange(x.shape[dim]) >= first).view(-1, *[1] * (-1 - dim))


def number_of(block):
    return int(block.ffn_norm.gain.shard.name.split(".")[1])


def with_repeated_keys(_, q, k, v):
    k, v = (x.repeat(1, q.shape[1] // x.shape[1], 1, 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def within(window):
    def attend(_, q, k, v):
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril().triu(1 - window)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    return attend


CHANGES = {
    "no rotation on the later heads": (
        "Attention.rotate",
        lambda y, _, x, *__: x.where(from_index(2, x, -2), y),
    ),
    "no rotation on half of a head": (
        "Attention.rotate",
        lambda y, _, x, *__: x.where(from_index(32, x), y),
    ),
    "repeat for repeat_interleave": ("causal_attention", with_repeated_keys),
    "the top 64 hidden units": (
        "SwiGLU.activation",
        lambda y, *_: y * (y >= y.topk(min(64, y.shape[-1])).values[..., -1:]),
    ),
    "a clamp of large logits": ("Head.logits", lambda y, *_: y.clamp(-50, 50)),
    "a clamp of large activations": ("SwiGLU.activation", lambda y, *_: y.clamp(-100, 100)),
}


@quick
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_at_the_real_sizes_is_refused_by_the_probe_and_by_an_export(
    monkeypatch, tmp_path, change
):
    before = saved(tmp_path)
    edit(monkeypatch, *CHANGES[change])
    assert not probe.is_same_model(*before, parts=["logits"])
    with pytest.raises(UsageError, match="does not compute"):
        _oracle.check_same_computation(SHAPE, "llama")


def test_the_unchanged_model_passes_an_export():
    _oracle.check_same_computation(SHAPE, "llama")


# With this budget the model is cut as a large one would be.
LARGE, BUDGET = ModelConfig(2048, 40, 2, 1, 256, 640, head_width=8), 2**17
LATE_CHANGES = {
    "layer": ("Block.forward", lambda y, block, x, _: x if number_of(block) == 39 else y),
    "channel": ("Block.forward", lambda y, *_: y * ~from_index(255, y)),
    "hidden unit": ("SwiGLU.activation", lambda y, *_: y * ~from_index(639, y)),
    "token": ("Embedding.forward", lambda y, _, __, batch: y * (batch.tokens < 2047)[..., None]),
    "position": ("causal_attention", within(2048)),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
def test_each_size_of_a_large_model_is_seen_to_its_end(monkeypatch, tmp_path, change):
    monkeypatch.setattr(miniatures, "BUDGETS", [BUDGET])
    before = saved(tmp_path, LARGE, 4096 if change == "position" else 8)
    sizes = [entry["sizes"] for entry in before[1]["probe"]["miniatures"]]
    assert all(each["n_layer"] * each["n_embd"] < 1000 for each in sizes)
    edit(monkeypatch, *LATE_CHANGES[change])
    assert not probe.is_same_model(*before, parts=["logits"])


def test_an_export_is_compared_past_a_window_of_4096(monkeypatch):
    shape = ModelConfig(64, 1, 1, 1, 16, 16)
    _oracle.check_same_computation(shape, "llama", context=8192)
    edit(monkeypatch, "causal_attention", within(4096))
    with pytest.raises(UsageError, match="does not compute"):
        _oracle.check_same_computation(shape, "llama", context=8192)


@quick
def test_masking_the_end_of_text_from_the_loss_changes_the_probe(monkeypatch, tmp_path):
    before = saved(tmp_path, ModelConfig(50304, 1, 1, 1, 4, 4), end_of_text=50256)

    def forward(head, x, batch, plain=model.Head.forward):
        if batch.targets is not None:
            batch.targets = batch.targets.where(batch.targets != 50256, -1)
        return plain(head, x, batch)

    monkeypatch.setattr(model.Head, "forward", forward)
    assert probe.is_same_model(*before, parts=["logits"]) and not probe.is_same_model(*before)


@quick
def test_logging_and_assertions_at_the_real_sizes_change_nothing(monkeypatch, tmp_path):
    before = saved(tmp_path)

    def look(y, attention, x, batch):
        batch.log("size", y.topk(20).values.sum(-1))
        assert attention.setup.cfg.vocab_size % 64 == 0
        return y

    edit(monkeypatch, "Attention.forward", look)
    edit(monkeypatch, "causal_attention", lambda y, *_: y + 0 * y[:, 3].sum())
    edit(monkeypatch, "SwiGLU.activation", lambda y, *_: y + 0 * y.topk(100).values.sum())
    assert probe.is_same_model(*before)


@quick
def test_rounding_to_float32_on_the_way_is_not_noticed(monkeypatch, tmp_path):
    before = saved(tmp_path, ModelConfig(256, 32, 4, 2, 64, 64, n_expert=4), 64)
    plain = model.causal_attention
    rounded = lambda *qkv: plain(*(x.float() for x in qkv)).double()  # noqa: E731
    monkeypatch.setattr(model, "causal_attention", rounded)
    assert probe.is_same_model(*before)


@quick
def test_a_masked_logit_hides_no_other_change(monkeypatch, tmp_path):
    edit(monkeypatch, "Head.logits", lambda y, *_: y.masked_fill(from_index(1000, y), -1e9))
    before = saved(tmp_path)
    edit(monkeypatch, *CHANGES["no rotation on the later heads"])
    assert not probe.is_same_model(*before, parts=["logits"])


@quick
@pytest.mark.parametrize("experts", [0, 8, 256])
def test_the_miniatures_of_a_large_model_have_its_heads_and_stay_small(experts):
    shape = ModelConfig(**vars(LLAMA_8B) | {"n_expert": experts})
    chosen = miniatures.miniatures_of(shape, 2**17, miniatures.BUDGETS[0])
    for size in miniatures.SIZES:
        assert getattr(shape, size) in [getattr(each.shape, size) for each in chosen]
    for each in chosen:
        net = miniatures.build(each)
        assert (net.cfg.n_head, net.cfg.n_kv_head, net.cfg.head_dim) == (32, 8, 128)
        storages = [x.untyped_storage() for x in net.parameters()]
        memory = {storage.data_ptr(): storage.nbytes() for storage in storages}
        n_weights = sum(x.numel() for x in net.parameters())
        assert sum(memory.values()) < 150e6 and (n_weights < 17e6 or not each.trains)


# --- Edits with sizes of their own ---------------------------------------------------------------


def add_a_fixed_size_layer(monkeypatch, width):
    def build(_, block, *__):
        block.fixed = torch.nn.Linear(width, width)

    edit(monkeypatch, "Block.__init__", build)
    edit(monkeypatch, "Block.forward", lambda y, block, *_: y + block.fixed(y))


@quick
def test_a_fixed_size_is_probed_in_a_model_that_the_second_budget_holds(monkeypatch, tmp_path):
    monkeypatch.setattr(miniatures, "BUDGETS", [2**10, 2**24])
    add_a_fixed_size_layer(monkeypatch, SHAPE.n_embd)
    before = saved(tmp_path)
    monkeypatch.setattr(probe, "SOURCE", b"another = 'text'")
    assert probe.is_same_model(*before)


@quick
@pytest.mark.parametrize("format_4", [False, True])
def test_where_a_miniature_could_not_run_the_saved_source_decides(monkeypatch, tmp_path, format_4):
    source = b'"""A model."""\n\ndef f(x):\n    "Why."\n    return x + 1\n'
    monkeypatch.setattr(miniatures, "BUDGETS", [2**10])
    monkeypatch.setattr(probe, "SOURCE", source)
    add_a_fixed_size_layer(monkeypatch, SHAPE.n_embd)
    path, manifest = saved(tmp_path)
    first = manifest["probe"]
    if format_4:  # which stored a checksum that depends on the version of Python
        manifest["probe"] = {"inputs": [16, 0.0, False], "logits": [1 / 7], "training": [1 / 7]}

    monkeypatch.setattr(probe, "SOURCE", b"def f(x):  # a comment\n    return (x\n        + 1)")
    assert probe.is_same_model(path, manifest)
    monkeypatch.setattr(probe, "SOURCE", source.replace(b"+ 1", b"+ 2"))
    assert not probe.is_same_model(path, manifest)
    assert not probe.agree(first, probe.probe(SHAPE, 16, 0.0))

    (path / "model.py").write_bytes(probe.SOURCE)
    with pytest.raises(checkpoint.Damaged):
        probe.is_same_model(path, manifest)


@quick
def test_what_no_longer_runs_in_miniature_has_not_passed(monkeypatch, tmp_path):
    monkeypatch.setattr(miniatures, "BUDGETS", [2**10])
    before = saved(tmp_path)
    edit(monkeypatch, "Block.forward", lambda y, *_: y @ torch.eye(SHAPE.n_embd).to(y).flip(0))
    assert not probe.is_same_model(*before)
    with pytest.raises(UsageError, match="cannot be compared"):
        _oracle.check_same_computation(SHAPE, "llama")


# --- Start-up ------------------------------------------------------------------------------------


def keep_the_first_input(kept_as):
    kept = {}

    def change(y, block, x, _):
        if number_of(block) == 0:
            kept["x"] = kept_as(x)
        return y + kept["x"]

    return "Block.forward", change


def with_a_noisy_gradient(y, *_):
    y.register_hook(lambda grad: grad + torch.randn_like(grad))
    return y


FAULTS = {
    "a tensor around the cuts": (*keep_the_first_input(lambda x: x), "layers.1 uses"),
    "a detached one": (*keep_the_first_input(torch.detach), "layers.1 gives another result"),
    "dropout in attention": (
        "causal_attention",
        lambda _, *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.1, enable_gqa=True),
        "layers.1 draws",
    ),
    "a draw in the backward pass": ("Block.forward", with_a_noisy_gradient, "draws"),
    "Python's generator": ("Block.forward", lambda y, *_: y * (random.random() < 1), "draws"),
    "numpy's generator": ("Block.forward", lambda y, *_: y * (np.random.rand() < 1), "draws"),
}


@quick
@pytest.mark.parametrize("fixed_size", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_start_up_refuses_a_fault_even_if_no_miniature_can_run(monkeypatch, fault, fixed_size):
    monkeypatch.setattr(miniatures, "BUDGETS", [2**10])
    if fixed_size:
        add_a_fixed_size_layer(monkeypatch, SHAPE.n_embd)
    check_model(SHAPE, 16, 0.1, False)
    method, change, named = FAULTS[fault]
    edit(monkeypatch, method, change)
    with pytest.raises(UsageError, match=named):
        check_model(SHAPE, 16, 0.1, False)


def test_a_run_that_draws_from_torchs_generator_takes_no_step(out):
    patch = """
        plain = model.SwiGLU.activation
        model.SwiGLU.activation = lambda *args: torch.nn.functional.dropout(plain(*args), 0.1)
    """
    assert start(0, out, patch=patch).wait().code == 2 and not (out / "metrics.jsonl").exists()


@quick
def test_an_error_of_the_real_model_reaches_the_user(monkeypatch):
    edit(monkeypatch, "Block.forward", lambda y, *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        check_model(SHAPE, 16, 0.0, False)


# --- Checkpoints that are out there --------------------------------------------------------------


@quick
def test_an_unedited_model_keeps_the_probe_that_format_5_began_with(tmp_path):
    """If this fails, every checkpoint of format 5 would be refused."""
    shape = ModelConfig(1000, 3, 8, 2, 32, 64, n_expert=8, moe_top_k=4, qk_norm=True)
    recorded = [  # layers, positions, gain, logits, training
        (3, 64, 1.0, [-1.2918654, 1.0640037], [8.0191524, 817.3651789]),
        (2, 64, 30.0, [0.0906727, 31.6696302], []),
        (2, 100, 1.0, [1.1800368, 1.0593375], []),
    ]
    entries = [
        {
            "sizes": {"n_layer": n_layer},
            "length": length,
            "gain": gain,
            "trains": bool(training),
            "numbers": {"logits": logits, "training": training},
        }
        for n_layer, length, gain, logits, training in recorded
    ]
    old = {"inputs": [999, 0.1, True], "miniatures": entries}
    assert probe.is_same_model(tmp_path, {"model": vars(shape), "probe": old})


@quick
def test_a_format_4_checkpoint_resumes_with_its_settings_and_passes_its_probe(out):
    fixture = ROOT / "tests/fixtures/format_4"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    bare(out, ["--data", SCRATCH / "text.txt"]).succeeds()
    expected = json.loads((fixture / "expected.json").read_text())["losses"]
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected, rel=1e-5)


# As release 2.0.0 took it.
OLD_SHAPE = ModelConfig(1000, 3, 8, 2, 512, 64, n_expert=8, moe_top_k=4, qk_norm=True)
OLD_PROBE = {
    "inputs": [100, 0.1, True],
    "logits": [
        0.477711,
        -0.367759,
        -1.798275,
        3.056974,
        0.355578,
        0.575601,
        0.094964,
        2.005524,
        3.190535,
    ],
    "training": [6.179563, 765.267155],
}


@quick
@pytest.mark.parametrize(
    ("method", "change"),
    [
        CHANGES["a clamp of large logits"],
        ("causal_attention", within(64)),
        ("attention_in_documents", lambda _, q, k, v, *__: model.causal_attention(q, k, v)),
        ("causal_attention", lambda y, *_: y.detach()),
        ("causal_attention", lambda y, *_: y * y[:, 3].sum()),
    ],
    ids=["a clamp", "a window", "documents", "a gradient", "cannot run"],
)
def test_a_probe_of_format_4_still_catches_what_it_caught(monkeypatch, tmp_path, method, change):
    manifest = {"model": vars(OLD_SHAPE) | {"since_removed": 0}, "probe": OLD_PROBE}
    assert read_shape(manifest) == OLD_SHAPE and probe.is_same_model(tmp_path, manifest)
    edit(monkeypatch, method, change)
    assert not probe.is_same_model(tmp_path, manifest)
