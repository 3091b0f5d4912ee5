"""A fast path gives the model of the plain one, or is not taken.

On a CPU the GPU's paths are switched on by hand, and masked attention stands in for `varlen_attn`.
`make test-gpu` runs the same tests on the real kernels.
"""

import dataclasses
import inspect
import types

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

import model
import parallel
import support
import train
from harness import (
    MOE,
    TINY,
    assert_same_run,
    calm,
    digest,
    edited,
    metrics,
    plan,
    quick,
    run,
    soak,
    start,
    trainer,
)
from support import fast_paths, gpu_memory
from support.packed_attention import Documents
from test_e2e import DEVICE

SHAPE = "--n-layer 2 --moe-every 2 --n-embd 32 --n-kv-head 2 --seq-len 16 --vocab-size 600"
EVERYTHING = f"{SHAPE} {MOE} --dtype bfloat16"
AS_A_GPU_DOES = "support.fast_paths.is_gpu = lambda _: True"
PATHS = {"stats", "project", "attend", "visit"}
HAS_GROUPED_KERNEL = DEVICE == "cpu" or torch.cuda.get_device_capability()[0] in (9, 10)
WITHOUT_KERNEL = [] if HAS_GROUPED_KERNEL else ["MixtureOfExperts.visit"]


def masked_attention(q, k, v, of_q, of_k, longest_q, longest_k, *, window_size, enable_gqa=False):
    """`varlen_attn`, as its documentation defines it."""
    assert window_size == (-1, 0) and of_q.dtype == torch.int32 and torch.equal(of_q, of_k)
    assert (of_q[0], of_q[-1]) == (0, len(q)) and of_q.diff().min() > 0
    assert of_q.diff().max() <= longest_q == longest_k
    documents = torch.bucketize(torch.arange(len(q)), of_q, right=True)
    mask = (documents[:, None] == documents).tril()
    q, k, v = (t.transpose(0, 1) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=enable_gqa).transpose(0, 1)


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(varlen, "varlen_attn", masked_attention)
    yield
    support.outline.outline.cache_clear()
    support.outline.count_parameters.cache_clear()


def new_trainer(*flags, fast=True):
    """Each space ends a document."""
    cfg, shape, data = plan(TINY, f"--device {DEVICE} --init-std 0.2", *flags)
    data.corpora[0].train.end_of_text = ord(" ")
    data = data._replace(packed=True)
    mesh = parallel.Mesh(torch.device(DEVICE), shard_weights=cfg.shard_weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast_paths, "is_gpu", lambda _: fast)
        trainer = train.Trainer(cfg, shape, data, mesh)
    trainer.start()
    return trainer


def replaced(trainer):
    return {name for module in trainer.model.modules() for name in PATHS & vars(module).keys()}


def assert_same_step(fast, plain, tolerance):
    assert fast.step()["loss"] == pytest.approx(plain.step()["loss"], rel=tolerance / 10)
    for ours, theirs in zip(fast.data_parallel.shares, plain.data_parallel.shares, strict=True):
        assert (ours.grad - theirs.grad).norm() <= tolerance * theirs.grad.norm(), ours.shard.name


@quick
@pytest.mark.parametrize("layout", ["", "--shard-weights --recompute", "--schedule zero-bubble"])
def test_every_path_is_taken_and_gives_the_plain_gradients(layout):
    # With all the experts chosen, rounding cannot send a token to another one.
    flags = EVERYTHING, "--moe-top-k 4 --micro-batch-size 4", layout
    fast, plain = new_trainer(*flags), new_trainer(*flags, fast=False)
    assert fast.plain_paths == WITHOUT_KERNEL and replaced(plain) == {"stats"}
    assert replaced(fast) | {"visit"} == PATHS and ("visit" in replaced(fast)) == HAS_GROUPED_KERNEL
    assert [(box.name, box.shape) for box in fast.boxes()] == [
        (box.name, box.shape) for box in plain.boxes()
    ]
    assert_same_step(fast, plain, 0.05)
    assert fast.evaluate() == pytest.approx(plain.evaluate(), rel=0.01)


@quick
def test_joined_matrices_follow_the_updates_and_a_weight_that_is_frozen_later():
    fast, plain = new_trainer(SHAPE), new_trainer(SHAPE, fast=False)
    assert "project" in replaced(fast)
    for _ in range(2):
        assert_same_step(fast, plain, 1e-9)
    for each in fast, plain:
        each.model.layers[1].attention.key.requires_grad_(False)
    assert_same_step(fast, plain, 1e-9)


@quick
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("bfloat16", 0.05)])
def test_a_cpus_norm_gives_the_plain_gradients_unless_it_is_edited(monkeypatch, dtype, tolerance):
    flags = f"--n-layer 1 --n-embd 128 --qk-norm --dtype {dtype}"
    fast, plain = trainer(flags), trainer(flags)
    for module in plain.model.modules():
        assert (vars(module).pop("forward", None) is not None) == isinstance(module, model.Norm)
    assert_same_step(fast, plain, tolerance)

    x = torch.randn(5, 3, 128, dtype=fast.model.setup.master).transpose(0, 1).requires_grad_()
    norms = [each.model.layers[-1].norm for each in (fast, plain)]
    grads = [torch.autograd.grad(norm(x).sum(), x) for norm in norms]
    torch.testing.assert_close(*grads, rtol=0, atol=tolerance)  # with strides of all kinds

    normalize = model.Norm.normalize
    monkeypatch.setattr(model.Norm, "normalize", lambda *args: 1.002 * normalize(*args))
    assert trainer(flags).plain_paths == ["Norm.forward"]


@quick
def test_the_offsets_of_documents_count_through_all_the_sequences():
    batch = new_trainer(SHAPE).model.batch(
        torch.zeros(3, 17, device=DEVICE), torch.tensor(True, device=DEVICE)
    )
    batch.document_starts = [[3, 15], [], [1]]
    documents = Documents(batch)
    assert documents.offsets.tolist() == [0, 3, 15, 16, 32, 33, 48]
    assert list(documents) == batch.document_starts


# Each edit takes the unedited method, and then that method's arguments.


def a_little_more(plain, self, x):
    return [1.002 * y for y in plain(self, x)]


def clamped(plain, self, x):
    return [y.clamp(-30, 30) for y in plain(self, x)]


def only_backward(plain, self, x):
    return plain(self, x.detach() / 2 + x / 2)


def only_in_evaluation(plain, self, x):
    return plain(self, x if self.training else 0.9 * x)


def only_in_the_last_layer(plain, self, x):
    return plain(self, 2 * x if self is LAST[0] else x)


def remembering(plain, self, x):
    self.largest = x.detach().max()
    return plain(self, x)


def with_a_setting(plain, self, x, scale=1.0):
    return plain(self, scale * x)


def logging(plain, self, q, k, v, batch):
    batch.report("largest", q.detach().float().max())
    return plain(self, q, k, v, batch)


def carrying(plain, self, q, k, v, batch):
    return plain(self, q, k, batch.carry.get("values", v), batch)


def wide_window(plain, q, k, v):
    """Only the last few of 16 positions lose a key."""
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril().triu(-12)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def with_a_capacity(plain, self, x, chosen, gates):
    is_crowded = F.one_hot(chosen).sum((0, 1)) > 0.9 * chosen.numel()
    return plain(self, x, chosen, gates * ~is_crowded[chosen])


def one_expert_differs(plain, self, x):
    return plain(self, x) * (1.01 if self is LAST[1] else 1)


def capped(plain, self, x, batch):
    return 200 * torch.tanh(plain(self, x, batch) / 200)


def with_signature(edited):
    """A function, which a class binds to its instances."""

    def method(*args, **kwargs):
        return edited(*args, **kwargs)

    method.__signature__ = inspect.signature(edited)
    return method


LAST = []  # the last attention and the last expert of the model that was built last


@quick
@pytest.mark.parametrize(
    ("owner", "method", "edit", "refused"),
    [
        (model.Attention, "project", a_little_more, "Attention.project"),
        (model.Attention, "project", clamped, "Attention.project"),
        (model.Attention, "project", only_backward, "Attention.project"),
        (model.Attention, "project", only_in_evaluation, "Attention.project"),
        (model.Attention, "project", only_in_the_last_layer, "Attention.project"),
        (model.Attention, "project", remembering, "Attention.project"),
        (model.Attention, "project", with_a_setting, "Attention.project"),
        (model.FeedForward, "project", clamped, "FeedForward.project"),
        (model.Attention, "attend", logging, "Attention.attend"),
        (model.Attention, "attend", carrying, "Attention.attend"),
        (model, "causal_attention", wide_window, "Attention.attend"),
        (model.MixtureOfExperts, "visit", with_a_capacity, "MixtureOfExperts.visit"),
        (model.Expert, "project", clamped, "MixtureOfExperts.visit"),
        (model.Expert, "forward", one_expert_differs, "MixtureOfExperts.visit"),
        (model.Head, "logits", capped, "Head.stats"),
        (model.SwiGLU, "activation", lambda _, self, gate, up: F.gelu(gate) * up, None),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_an_edited_method_stays_and_no_other(monkeypatch, owner, method, edit, refused):
    def compare(self, net, *args, real=fast_paths.FastPaths.__init__):
        LAST[:] = net.layers[2].attention, net.layers[2].ffn.experts[-1]
        real(self, net, *args)

    LAST[:] = None, None
    monkeypatch.setattr(fast_paths.FastPaths, "__init__", compare)
    edited = types.MethodType(edit, getattr(owner, method))  # which supplies `plain`
    monkeypatch.setattr(owner, method, with_signature(edited))
    trainer = new_trainer(EVERYTHING)
    assert set(trainer.plain_paths) == {refused, *WITHOUT_KERNEL} - {None}
    assert trainer.step()["loss"] > 0


@quick
def test_a_kernel_that_is_wrong_or_fails_is_not_used(monkeypatch):
    def across_documents(q, k, v, *_, **__):
        return v.repeat_interleave(2, dim=1) + 0 * q + 0 * k.sum()

    monkeypatch.setattr(varlen, "varlen_attn", across_documents)
    monkeypatch.setattr(F, "grouped_mm", None)
    assert new_trainer(EVERYTHING).plain_paths == ["Attention.attend", "MixtureOfExperts.visit"]


@quick
def test_matrices_that_do_not_learn_together_are_not_joined(monkeypatch):
    def freeze(net, real=support.edit_checks.match_one_process):
        real(net)
        net.layers[2].attention.key.requires_grad_(False)

    monkeypatch.setattr(support.edit_checks, "match_one_process", freeze)
    assert new_trainer(SHAPE).plain_paths == ["Attention.project"]


@quick
def test_a_small_gpu_is_told_a_smaller_size_that_divides_the_batch(monkeypatch):
    cfg, shape, _ = plan(TINY, "--global-batch-size 24 --micro-batch-size 24")
    cfg = dataclasses.replace(cfg, device="cuda")
    for name in "memory_reserved", "memory_allocated":
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    for n_sequences, remedy in (100, "size 12"), (7, "size 6"), (0, "--pp"):
        free = gpu_memory.bytes_of_a_pass(cfg, shape, n_sequences) / 0.9
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda free=free: (free, free))
        assert str(gpu_memory.too_small(cfg, shape)).endswith(remedy)


# --- On several ranks of a CPU -------------------------------------------------------------------


def assert_close_run(out, expected):
    for line, wanted in zip(metrics(out), metrics(expected), strict=True):
        for name in "loss", "grad_norm":
            assert line[name] == pytest.approx(wanted[name], rel=0.01)


def test_what_one_stage_refuses_no_stage_takes(out):
    patch = f"""
        {AS_A_GPU_DOES}
        if RANK == 1:
            support.joined_matmuls.project = lambda rows, joined, x: 1 / 0
        def check(trainer):
            assert trainer.plain_paths == ["Attention.project", "FeedForward.project"]
            assert not any("project" in vars(module) for module in trainer.model.modules())
        before(train.Trainer, "step", check)
    """
    run(2, out, "--pp 2 --steps 2", patch=patch)


ALL_TAKEN = f"""
    {AS_A_GPU_DOES}
    def check(trainer):
        assert not trainer.plain_paths
        assert any("project" in vars(module) for module in trainer.model.modules())
    before(train.Trainer, "step", check)
"""


def test_joined_matrices_give_the_same_run_in_a_layout(out):
    run(4, out, "--tp 2 --shard-weights --schedule zero-bubble", patch=ALL_TAKEN)
    assert_same_run(out, calm(0), 1e-9)


@pytest.mark.parametrize(
    ("title", "refused"),
    [
        ("LoRA on an imported model", []),
        ("A gate on attention, and another activation", []),
        pytest.param("A shared expert", [], marks=soak),
        pytest.param("A value residual", [], marks=soak),
        pytest.param("A sliding window", [], marks=soak),
        pytest.param("A plain `nn` module", [], marks=soak),
        pytest.param("Balancing experts without a loss", [], marks=soak),
        pytest.param("A z-loss and a soft cap", ["Head.stats"], marks=soak),
    ],
)
def test_the_docs_edits_train_alike_on_a_gpus_paths(tmp_path, title, refused):
    patch = f"""
        {AS_A_GPU_DOES}
        def check(trainer):
            assert trainer.plain_paths == {refused}, trainer.plain_paths
        before(train.Trainer, "step", check)
    """
    source = edited(tmp_path, title)
    flags = f"{EVERYTHING} --moe-top-k 4 --steps 2 --eval-every 0 --init-std 0.2"
    start(0, tmp_path / "fast", flags, source=source, patch=patch).succeeds()
    start(0, tmp_path / "plain", flags, source=source).succeeds()
    assert_close_run(tmp_path / "fast", tmp_path / "plain")


@soak
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(0, ""), (2, "--tp 2 --schedule zero-bubble --micro-batch-size 4"), (2, "--cp 2 --ep 2")],
)
def test_compiled_paths_follow_the_plain_ones(out, ranks, layout):
    flags = f"{EVERYTHING} --moe-top-k 4 --steps 2 --eval-every 0 --init-std 0.2"
    assert_close_run(run(ranks, out, flags, layout, "--compile", patch=ALL_TAKEN), calm(0, flags))


def test_grouped_experts_follow_the_plain_ones_under_expert_parallelism(tmp_path):
    flags = f"{EVERYTHING} --moe-top-k 3 --ep 2 --steps 2"
    fast = run(2, tmp_path / "fast", flags, patch=ALL_TAKEN)
    assert_close_run(fast, calm(2, flags))


@pytest.mark.parametrize("more", ["", pytest.param("--compile", marks=soak)])
def test_a_gpus_paths_give_the_same_bits_in_every_layout(tmp_path, more):
    flags = f"{EVERYTHING} --bitwise --steps 2 --eval-every 0 {more}"
    alone = run(0, tmp_path / "alone", flags, patch=ALL_TAKEN)
    layout = "--pp 2 --ep 2 --shard-weights --recompute"
    assert digest(run(4, tmp_path / "split", flags, layout, patch=ALL_TAKEN)) == digest(alone)
