"""The counter of live tensors, which tools.plan, tools.trace and the benchmark share."""

import itertools

import pytest
import torch

import model
from harness import TINY, planned, quick, trainer
from tools._common.tensor_counter import bytes_of, counting

pytestmark = [quick, pytest.mark.parametrize("device", ["cpu", "meta"])]


def new(device, size):
    return torch.zeros(size, dtype=torch.uint8, device=device)


def test_storage_counts_once_and_until_its_last_view_is_gone(device):
    old = new(device, 5000)
    with counting(device) as memory:
        old[:10].add_(1)
        new({"cpu": "meta", "meta": "cpu"}[device], 7000)
        whole = new(device, 1000)
        view, copy = whole[:1], whole.clone()
        assert memory.live == bytes_of([whole, view, copy]) == 2000
        del whole, copy
        assert memory.live == 1000
        torch.add(view, view, out=new(device, 0))
    del view
    assert (memory.live, memory.peak) == (0, 2000)


def test_what_only_autograd_holds_counts_until_the_backward_pass(device):
    x = torch.zeros(1000, device=device, requires_grad=True)
    with counting(device) as memory:
        loss = x.exp().exp().sum()
        assert memory.live == 2 * 4000 + 4
        loss.backward()
        assert memory.live == 4000 + 4  # x.grad


def test_existing_tensors_count_and_resizing_is_followed(device):
    kept, resized = new(device, 300), new(device, 1000)
    with counting(device, existing=True) as memory:
        others = memory.live - 1300
        resized.untyped_storage().resize_(0)
        assert memory.live == others + 300
        resized.untyped_storage().resize_(2000)
        del kept, resized
    assert (memory.live, memory.peak) == (others, others + 2300)


def test_the_peak_of_a_step_is_what_the_allocator_reports(device):
    flags = "--n-embd 64 --ffn-hidden 192 --seq-len 64 --vocab-size 1201 --dtype float32"
    with torch.profiler.profile(profile_memory=True) as profiler:
        trainer(flags).step()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    if device == "meta":
        counted = planned(TINY, flags)[0]["peak_bytes"]
    else:
        with counting(device) as memory:
            trainer(flags).step()
        counted = memory.peak
    assert counted == pytest.approx(max(itertools.accumulate(n for _, n in changes)), rel=0.03)


def test_the_mask_of_context_parallel_attention_on_a_gpu_can_be_made_while_counting(device):
    model._lower_right_mask(2, 4)  # as in the steps before the counted one
    with counting(device):
        assert model._lower_right_mask(2, 4).seq_len_kv == 4
