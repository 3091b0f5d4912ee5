"""A run remembers its code."""

import json
import re
import shutil

import pytest

import checkpoint
import model
import support
import support.probe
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
from tools.hf import _oracle


def bare(out, *flags, ranks=0):
    """A launch that has forgotten TINY."""
    return Share(ranks, words(["--out-dir", out], *flags))


GELU = "-        return F.silu(gate) * up\n+        return F.gelu(gate) * up\n"
REFACTORED = """\
-        return F.silu(gate) * up
+        # The same function.
+        return up * gate / (1 + (-gate).exp())
@@
-        return F.rms_norm(x.to(gain.dtype), gain.shape, gain, self.eps).to(self.dtype)
+        return (x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * gain).to(self.dtype)
@@
-        stats = softmax_stats_in_blocks(self, x, batch.targets - self.first, batch)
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
    (source := edited(tmp_path, diff=GELU), copy := checkpoint.latest(out) / "model.py")
    for job in users_of(out, source):
        assert job.code == 2 and str(copy) in job.output
    assert contents(out) == before and copy.read_bytes() == (ROOT / "model.py").read_bytes()
    for flag in "--branch-from", "--init-from":
        start(0, tmp_path / flag, [flag, out], "--steps 7", source=source).succeeds()
    export = words(["export", tmp_path / "--init-from", tmp_path / "theirs"])
    job = Share(0, export, entry="tools.hf", source=source).fails()
    assert "transformers" in job.output and not (tmp_path / "theirs").exists()


@quick
@pytest.mark.parametrize(
    ("owner", "name", "limit"), [(model.Head, "logits", 50), (model.SwiGLU, "activation", 100)]
)
def test_a_clamp_that_only_large_values_meet_is_noticed(monkeypatch, owner, name, limit):
    manifest, plain = checkpoint.read_manifest(checkpoint.latest(calm(0))), getattr(owner, name)
    shape = model.ModelConfig(**manifest["model"] | {"n_embd": 64})
    before = support.probe.probe.__wrapped__(shape, 8, 0.0)
    monkeypatch.setattr(owner, name, lambda *args: plain(*args).clamp(-limit, limit))
    assert not support.probe.fits(shape, before)
    with pytest.raises(support.errors.UsageError, match="transformers"):
        _oracle.check_same_computation(shape, "llama")


@quick
def test_rounding_to_float32_on_the_way_is_not_noticed(monkeypatch):
    shape, plain = model.ModelConfig(256, 32, 4, 2, 64, 64, n_expert=4), model.causal_attention
    before = support.probe.probe.__wrapped__(shape, 64, 0.0)
    rounded = lambda *qkv: plain(*(x.float() for x in qkv)).double()  # noqa: E731
    monkeypatch.setattr(model, "causal_attention", rounded)
    assert support.probe.fits(shape, before)


ACROSS_DOCUMENTS = """\
-        attend = functools.partial(attention_in_documents, starts=batch.document_starts)
+        attend = causal_attention
"""
WITH_PADDING = """\
-        total = values.flatten().where(real, 0).sum(dtype=dtype)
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
def test_each_edit_of_the_docs_changes_the_probe(tmp_path, title):
    patch = f"""
        from support.probe import agree
        from support.probe import probe
        old = checkpoint.read_manifest({str(checkpoint.latest(calm(0, MOE)))!r})
        new, packed = (probe(model.ModelConfig(**old["model"]), 8, 0.1, x) for x in (False, True))
        have_run = len(new["logits"]) == len(packed["logits"]) > 1  # and not hashed the source
        os._exit(7 if have_run and not agree(old["probe"], new) else 0)
    """
    assert start(0, "unused", patch=patch, source=edited(tmp_path, title)).wait().code == 7


@quick
def test_the_probe_is_as_small_for_any_model_and_the_same_in_every_layout_and_dtype(monkeypatch):
    build, sizes = model.Transformer.__init__, []

    def measured(net, *args, **kwargs):
        build(net, *args, **kwargs)
        sizes.append(sum(x.numel() for x in net.parameters()))

    monkeypatch.setattr(model.Transformer, "__init__", measured)
    huge = model.ModelConfig(128256, 126, 128, 8, 16384, 53248, n_expert=256, moe_top_k=8)
    assert len(support.probe.probe(huge, 2**17, 0.0)["logits"]) > 1 and max(sizes) < 2e6
    runs = calm(0, MOE), calm(2, f"{MOE} --pp 2 --dtype float32")
    first, second = (checkpoint.read_manifest(checkpoint.latest(x))["probe"] for x in runs)
    assert support.probe.agree(first, second)


@quick
def test_a_format_4_checkpoint_resumes_with_its_settings_and_passes_its_probe(out):
    fixture = ROOT / "tests/fixtures/format_4"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    bare(out, ["--data", SCRATCH / "text.txt"]).succeeds()
    expected = json.loads((fixture / "expected.json").read_text())["losses"]
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected, rel=1e-5)
