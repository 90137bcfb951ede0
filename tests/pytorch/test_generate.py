"""Whole decoders through `generate()`, as transformers writes them."""

import copy
import logging

import pytest
import torch
from torch.testing import assert_close

import tunefarm
from tests.support.models import hits, small_decoder


def generate(model, prompts, steps=4, **options):
    """The logits of each step. Prompts are padded on the left."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(one)) + one for one in prompts])
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False, "pad_token_id": 0}
    out = model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=steps, min_new_tokens=steps, **options)
    return torch.stack(out.logits)


def with_kernels(compiled, model):
    fast = copy.deepcopy(model)
    fast.forward = compiled(fast.forward, dynamic=True)
    return fast


def operators():
    return sorted(name.split()[0] for name, count in hits().items() for _ in range(count))


@pytest.mark.parametrize(
    ("cache", "attention", "prompts"),
    [
        ("dynamic", "sdpa", [[5, 9, 2, 7, 4]]),
        ("static", "sdpa", [[5, 9, 2, 7, 4]]),
        ("dynamic", "eager", [[5, 9, 2, 7, 4], [3, 8], [6, 1, 1]]),
    ],
)
def test_prefill_and_decoding_run_on_kernels_with_no_new_trace_or_plan(
    compiled, packs, caplog, cache, attention, prompts
):
    model, options = small_decoder(attention), {"cache_implementation": cache}
    fast = with_kernels(compiled, model)
    with caplog.at_level(logging.WARNING, "tunefarm"):
        assert_close(generate(fast, prompts, **options), generate(model, prompts, **options), atol=1e-4, rtol=1e-4)
    assert not caplog.text
    layer = ["attention", *["matmul"] * 7, *["rmsnorm", "rotary"] * 2]
    assert operators() == sorted([*layer, *layer, "matmul", "rmsnorm"])
    assert all("--kv-heads 2" in name for name in hits() if name.startswith("attention"))
    reports = tunefarm.backend_reports()
    assert len(reports) == 2
    assert not {one.operator for one in reports[-1].left_out} & {"clone", "expand", "silu", "neg"}
    longer = [[4, 4, 8, 1, 3, 3, *one] for one in prompts]
    with torch._dynamo.config.patch(error_on_recompile=True):
        ours = generate(fast, longer, 20, **options)
    assert_close(ours, generate(model, longer, 20, **options), atol=1e-4, rtol=1e-4)
    assert (tunefarm.backend_reports(), len(packs)) == (reports, 15)


def test_bfloat16_logits_are_no_further_from_float32s_than_eagers(compiled):
    model, ids = small_decoder().bfloat16(), torch.randint(1, 100, (1, 300))
    exact = copy.deepcopy(model).float()(ids).logits
    ours, eager = (one(ids).logits for one in (compiled(model, dynamic=False), model))
    assert (ours - exact).norm() <= (eager - exact).norm()
    assert all("--dtype bfloat16" in name for name in hits())
