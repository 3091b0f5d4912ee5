"""One step: gradients, randomness, rates and devices."""

import dataclasses
import functools
import time

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import checkpoint
import model
import parallel
import support
from harness import (
    MOE,
    ROOT,
    TINY,
    grad_of,
    on_meta,
    plan,
    quick,
    run,
    trainer,
    wait_until,
)
from tools._common import tensor_counter


@quick
def test_the_handwritten_backward_passes_match_finite_differences():
    one = trainer(
        MOE,
        "--n-layer 2 --moe-every 2 --moe-aux-coef 0.5 --grad-clip 0 --lr 0 --tie-embeddings",
        "--qk-norm --qkv-bias --head-dim 6 --vocab-size 2100",  # several blocks of the vocabulary
    )

    def objective():
        one.state.consumed_train_samples = 0
        line = one.step()
        return line["loss"] + 0.5 * line["aux_loss"]

    objective()
    generator = torch.Generator().manual_seed(0)
    for shard, grad in [(s, grad_of(s.param).clone()) for s in parallel.shards_of(one.model)]:
        nudge = 1e-6 * torch.randn(grad.shape, dtype=grad.dtype, generator=generator)
        shard.param.data += nudge
        higher = objective()
        shard.param.data -= 2 * nudge
        slope = (higher - objective()) / 2
        shard.param.data += nudge
        assert float((grad * nudge).sum()) == pytest.approx(slope, rel=1e-4, abs=1e-14), shard.name


@quick
def test_any_activation_keeps_only_its_inputs_and_gets_its_own_gradient():
    activation = functools.partial(model.recomputed, lambda gate, up: gate.tanh().square() * up)
    inputs, kept = [torch.randn(5, dtype=torch.float64, requires_grad=True) for _ in range(2)], []
    assert torch.autograd.gradcheck(activation, inputs)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        activation(*inputs)
    assert [x.data_ptr() for x in kept] == [x.data_ptr() for x in inputs]


@quick
def test_muon_takes_the_steps_of_pytorchs_muon():
    one = trainer("--optimizer muon --dtype float32")
    shards = [s for s in parallel.shards_of(one.model) if s.role in ("input", "output")]
    initial = [shard.param.detach().clone() for shard in shards]
    twins = [torch.nn.Parameter(weights.clone()) for weights in initial]
    theirs = torch.optim.Muon(twins, 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    torch.manual_seed(0)
    for _ in range(3):
        for shard, twin in zip(shards, twins, strict=True):
            twin.grad = grad_of(shard.param).normal_().clone()
        one.optimizer.step(0.01)
        theirs.step()
    for shard, twin, weights in zip(shards, twins, initial, strict=True):
        assert (shard.param - twin).norm() < 0.05 * (twin - weights).norm()  # theirs is bfloat16


@quick
@pytest.mark.parametrize("n", [1, 2, 5, 16, 17, 1000])
def test_each_epoch_visits_every_window_once_in_a_new_order(n):
    epochs = support.order.shuffled(np.arange(3 * n) + 2**33 * n, n, seed=n).reshape(3, n)
    assert (np.sort(epochs) == np.arange(n)).all()
    assert support.order.shuffled(np.array([2**33 * n + n]), n, seed=n) == epochs[1, 0]
    if n == 1000:
        others = [
            np.arange(n),
            epochs[1],
            support.order.shuffled(np.arange(n) + 2**33 * n, n, seed=0),
        ]
        assert all(abs(np.corrcoef(epochs[0], other)[0, 1]) < 0.1 for other in others)


@quick
def test_dropout_drops_its_share_independently_at_each_sample_layer_and_site():
    net = trainer("--dropout 0.25 --seq-len 64").model
    batch = net.batch(torch.zeros(64, 65), torch.ones(64, 64, dtype=torch.bool))
    batch.noise = model.hash32(0, torch.arange(64)[:, None], batch.positions)
    ones = torch.ones(64, 64, 16)
    masks = [block.dropout(ones, batch, site) for block in net.layers[1:3] for site in (0, 1)]
    masks = torch.stack([*masks, masks[0].roll(1, 0), masks[0].roll(1, 1), masks[0].roll(1, 2)])
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert masks.flatten(1).mean(1).tolist() == pytest.approx([1] * 7, abs=0.01)
    assert (torch.corrcoef(masks.flatten(1)) - torch.eye(7)).abs().max() < 0.02


@quick
def test_mfu_is_the_share_of_the_cards_own_peak(monkeypatch):
    cfg, shape, _ = plan(
        ["--config", ROOT / "configs/gpt_124m.toml"], "--device cpu --dtype bfloat16"
    )
    on_gpu = dataclasses.replace(cfg, device="cuda")
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 0)
    flops = 512 * 1024 * (6 * 123_587_328 + 12 * 12 * 768 * 1024)
    for card, peak in ("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda name=card: name)
        mfu = support.speed.measure(on_gpu, shape, 1, time.perf_counter() - 100)["mfu"]
        assert mfu == pytest.approx(flops / peak / 100, rel=0.05)


@quick
@pytest.mark.parametrize("flags", ["--recompute", "--shard-weights --optimizer muon"])
def test_no_tensor_of_a_step_is_left_on_the_cpu_when_the_device_is_another(monkeypatch, flags):
    """A whole step and an evaluation on the meta device, which has no values to read back."""
    mixed = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            if len({x.device for x in tensors if x.ndim}) > 1:
                mixed.append(function)
            return function(*args, **kwargs or {})

    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: [1] * len(x) if x.is_meta else tolist(x))
    one = on_meta(plan(TINY, "--dtype bfloat16 --n-layer 1", flags), 0, 1)
    with Watch():
        one.step()
        one.evaluate()
    assert one.optimizer.updates == 1 and not mixed
    assert all(box.data.is_meta for box in one.boxes())


@quick
def test_the_learning_rate_warms_up_and_decays_to_its_minimum():
    def rates(name):
        cfg = plan(TINY, "--lr 1 --min-lr 0.2 --warmup-steps 2 --steps 12 --lr-schedule", name).cfg
        return [support.optimizers.learning_rate(cfg, step) for step in (1, 2, 7, 12)]

    assert rates("cosine") == pytest.approx([0.5, 1, 0.6, 0.2])
    assert rates("constant") == [0.5, 1, 1, 1]
    assert rates("wsd") == pytest.approx([0.5, 1, 1, 0.2])


@quick
def test_each_matrix_is_cast_once_in_a_step_and_never_goes_stale():
    one, casts = trainer(MOE, "--dtype bfloat16 --micro-batch-size 2 --n-layer 1"), []
    buckets = [b for b in one.data_parallel.buckets if b.weights.dtype == torch.bfloat16]
    homes = {bucket.my_weights.untyped_storage().data_ptr() for bucket in buckets}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sources = [x for x in args if isinstance(x, torch.Tensor)]
            if getattr(result, "dtype", None) == torch.bfloat16:
                casts.extend(x.numel() for x in sources if x.untyped_storage().data_ptr() in homes)
            return result

    attention, used = one.model.layers[1].attention, []
    attention.register_forward_hook(lambda layer, *_: used.append(layer.query.detach().clone()))
    for _ in range(2):
        weights = attention.query.detach().clone()
        with Watch():
            one.step()
        assert weights.dtype == torch.float32 and torch.equal(used[-1], weights.bfloat16())
    matrices = [s for s in parallel.shards_of(one.model) if s.role in ("input", "output")]
    assert sum(casts) == 2 * (sum(shard.param.numel() for shard in matrices) + 259 * 16)


@quick
def test_experts_in_bfloat16_on_a_cpu_see_few_sizes_and_learn_nothing_from_the_padding(monkeypatch):
    def step():
        one = trainer(MOE, "--dtype bfloat16 --n-layer 1 --seq-len 16")
        one.step()
        return torch.cat([bucket.grads[0] for bucket in one.data_parallel.buckets])

    seen, plain = [], model.SwiGLU.forward
    monkeypatch.setattr(model.SwiGLU, "forward", lambda e, x: seen.append(len(x)) or plain(e, x))
    grads = step()
    monkeypatch.delattr(model.Expert, "forward")
    true_grads, sizes, true_sizes = step(), seen[:4], seen[4:]
    assert sizes != true_sizes and sizes == [n + -n % 32 for n in true_sizes]
    assert (grads - true_grads).norm() < 0.01 * true_grads.norm()


@quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_head_and_loss_peak_below_three_bytes_a_logit(dtype):
    net = model.Transformer(model.ModelConfig(50304, 1, 1, 1, 4, 4), 256, dtype=dtype)
    net.initialize(0, 1.0)
    cfg = support.config.Config(vocab_size=50304, device="cpu")
    assert support.fast_paths.FastPaths(net, cfg, False, checkpoint.Ranks()).refused == []
    tokens = torch.zeros(1, 256, dtype=int)
    with tensor_counter.counting("cpu") as memory:
        net(tokens, targets=tokens).backward()
    assert 1 < memory.peak / (256 * 50304) < 3


@quick
def test_a_rank_reads_only_its_own_windows_and_does_so_a_step_ahead(monkeypatch):
    one, reads, real = on_meta(plan(TINY, world=4), 3, 4), [], support.windows.Tokens.read
    monkeypatch.setattr(
        support.windows.Tokens, "read", lambda *args: reads.append(1) or real(*args)
    )
    rows = one._my_sequences(8)
    for first in 0, 8, 16:
        one.loader.training(first + rows)
    wait_until(lambda: len(reads) >= 4 * 2)
    assert rows.tolist() == [6, 7] and len(reads) == 4 * 2


@quick
def test_the_norm_of_a_large_float32_gradient_is_exact_to_rounding():
    net = model.Transformer(model.ModelConfig(2**19, 1, 2, 2, 16, 8, tie_embeddings=True), 8)
    data_parallel = parallel.DataParallel(net.layers, torch.float32, False, parallel.Bucket)
    exact = 0.0
    for bucket in data_parallel.buckets:
        exact += bucket.grads.uniform_().pow_(8).double().square().sum().item()
    assert sum(data_parallel.squared_norm()).item() == pytest.approx(exact, rel=1e-6)


@quick
def test_every_tensor_of_the_model_moves_with_it_and_only_weights_are_in_its_state_dict():
    net = model.Transformer(model.ModelConfig(9, 1, 2, 2, 16, 8), 8, dropout=0.1)
    assert net.get_parameter("layers.1.attention.query").shard.name == "layers.0.attention.query"
    net.to("meta")
    tokens = torch.zeros(2, 8, dtype=torch.int64, device="meta")
    assert (
        net(tokens, targets=tokens).is_meta
        and net.batch(tokens, tokens[:, 1:] > 0).positions.is_meta
    )
    assert net.state_dict().keys() == dict(net.named_parameters()).keys()


@quick
def test_a_run_never_imports_the_compiler_which_would_cost_each_rank_a_second(out):
    patch = """
        def check():
            assert not {"torch._dynamo", "sympy"} & sys.modules.keys()
        at_exit(check)
    """
    run(2, out, MOE, "--pp 2 --bitwise --steps 2", patch=patch)


@quick
def test_every_parameter_starts_aligned_for_a_gpus_matmuls():
    one = trainer("--dtype bfloat16 --n-embd 24 --head-dim 6 --qk-norm")
    views = [x for b in one.data_parallel.buckets for x in b.views(b.weights).values()]
    assert len(views) == len([*one.model.parameters()])
    assert all(view.data_ptr() % 16 == 0 for view in views)


@quick
def test_a_steps_all_reduce_is_laid_out_alike_whatever_the_launch_has_reported_before(monkeypatch):
    """Its order of additions depends on a number's place, and a resume has to repeat the bits."""
    sizes = []
    monkeypatch.setattr(checkpoint.Ranks, "sum", lambda _, x: sizes.append(len(x)) or x)
    one = trainer(MOE)
    one.step()
    first = sizes[-1]
    one.evaluate()
    one.step()
    assert sizes[-1] == first
