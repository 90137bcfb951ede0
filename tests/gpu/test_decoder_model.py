"""A small float16 decoder through `generate()`, with each kernel run in the interpreter."""

import copy

import pytest
import torch
from torch.testing import assert_close

import tunefarm
from tests.gpu.interpreted import interpret, space_on
from tests.pytorch.test_generate import generate
from tests.support.models import one_thread, small_decoder  # noqa: F401
from tunefarm.core.dispatch import TableRow
from tunefarm.core.ranges import corners
from tunefarm.pytorch.provider import KernelProvider
from tunefarm.runtime.signature import Packed
from tunefarm.runtime.sizing import Sizing

_FEW = 16


class Interpreted:
    """As tuning would leave it: with one variant for few rows and another for many."""

    def __init__(self, target, workload):
        self.workload, self.calls, space = workload, [], space_on(target, workload)
        self.source = space.render(space.default())
        if len(workload.ranges) == 1:
            table = [TableRow((_FEW,), 0), TableRow(corners(workload)[-1], 1)]
            self.source = space.join([space.at((1,)).default(), space.default()], table)
        self._sizing = Sizing(workload, self.source.entrypoint.dispatch)

    def pack(self, weight):
        return Packed(self, 0, weight)

    def __call__(self, *inputs):
        sizes = tuple(self._sizing.read(inputs)[0][: len(self.workload.ranges)])
        self.calls.append(sizes)
        arrays = [(one.memory if isinstance(one, Packed) else one).numpy() for one in inputs]
        return torch.from_numpy(interpret(self.source, self.workload.at(sizes), arrays, sizes=sizes))


@pytest.mark.parametrize("target", ["v100", "t4"])
def test_prefill_and_two_steps_give_eagers_logits(target, one_thread, monkeypatch):  # noqa: F811
    """The MLP has int4 weights, and the other layers float16 ones."""
    kernels = {}

    def kernel_for(need):
        workload = next((one for one in kernels if need.is_met_by(one)), need.wanted)
        return kernels.get(workload) or kernels.setdefault(workload, Interpreted(target, workload))

    monkeypatch.setattr(KernelProvider, "ranges", lambda _, needs, device: {one: kernel_for(one) for one in needs})
    monkeypatch.setattr(
        "tunefarm.pytorch.rewriting.graph.join_chains", lambda *_: None
    )  # Only a CPU's own kernels chain.
    model, prompts = tunefarm.quantize(small_decoder(layers=1).half(), group=32, skip=["self_attn"]), [[*range(1, 21)]]
    expected = generate(copy.deepcopy(model).float(), prompts, 3)
    model.forward = torch.compile(model.forward, backend="tunefarm", dynamic=True, options={"compare": False})
    assert_close(generate(model, prompts, 3), expected, atol=0.02, rtol=0)
    calls = {str(workload).partition(" --dtype")[0]: kernel.calls for workload, kernel in kernels.items()}
    assert calls["attention 1..16 4 1 16 --keys 1..8192 --kv-heads 2"] == [(1, 21), (1, 22)]
    assert [kernel.calls for one, kernel in kernels.items() if "int4" in str(one)] == [[(20,), (1,), (1,)]] * 3
    assert all(one.kernel_flops > 0.98 * one.flops for one in tunefarm.backend_reports())
