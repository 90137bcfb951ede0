"""The backend on sizes that vary: one plan, one packed copy, and eager's results at every size."""

import logging
import math
import os
import random
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import tunefarm
from tests.support.models import assert_same, hits, reasons, small
from tests.support.programs import until
from tunefarm.pytorch.background import Background
from tunefarm.pytorch.planning import fixed as planning
from tunefarm.runtime.chain import Chain

SHAPES = [(2, 12), (3, 5), (1, 9), (1, 1), (4, 1), (2, 40), (7, 33), (1, 2)]


@pytest.fixture
def farm(named_rig, one_thread):
    with torch.no_grad():
        yield named_rig.farm


def compile_with(model, dynamic=True, **options):
    return torch.compile(model, backend="tunefarm", dynamic=dynamic, options={"compare": False, **options})


def statuses():
    return {use.status for use in tunefarm.backend_reports()[-1].kernels}


@pytest.mark.parametrize(
    ("kind", "attention", "first"),
    [("bert", "sdpa", (1, 1)), ("bert", "eager", (1, 9)), ("gpt2", "sdpa", (2, 12)), ("llama", "sdpa", (1, 1))],
)
def test_a_new_shape_costs_no_kernel_and_no_packing(compiled, packs, kind, attention, first):
    fast, used = compiled(model := small(kind, attention)[0], dynamic=True), []
    for shape in (first, *SHAPES):
        inputs = small(kind, attention, *shape)[1]
        assert_same(fast(*inputs), model(*inputs))
        used.append(({name for name in hits() if kind == "bert" or "attention" not in name}, len(packs)))
    assert all(one == used[0] for one in used) and len(packs) >= 8
    assert all(".." in name for name in hits()) and any("attention" in name for name in hits())
    assert len([one for one in tunefarm.backend_reports() if one.kernels]) <= 4 * (2 if kind == "gpt2" else 1)


def test_an_encoder_runs_as_one_chain(compiled, monkeypatch):
    runs, run = [], Chain.run
    monkeypatch.setattr(Chain, "run", lambda *given: (runs.append(given[0]), run(*given)))
    model, inputs = small("bert")
    assert_same(compiled(model, dynamic=True)(*inputs), model(*inputs))
    assert len(runs) == 1 and sum(hits().values()) == 19


def test_threads_may_call_one_model_at_once_with_any_sizes(compiled):
    fast, faults = compiled(model := small("bert")[0], dynamic=True), []
    cases = [(inputs := small("bert", batch=batch, length=9 * batch)[1], model(*inputs)) for batch in (2, 3, 5)]
    fast(*cases[0][0])

    def serve(inputs, expected):
        with torch.no_grad():
            faults.extend(not torch.allclose(fast(*inputs), expected, atol=1e-4) for _ in range(30))

    threads = [threading.Thread(target=serve, args=case) for case in cases]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert faults == [False] * 90


class Shapes(nn.Module):
    """Each way of using a size that a plan for one call's numbers would get wrong in the next."""

    def __init__(self):
        super().__init__()
        self.layer, self.square, self.norm = nn.Linear(16, 24), nn.Parameter(torch.randn(16, 16) / 4), nn.LayerNorm(24)
        self.mha = nn.MultiheadAttention(16, 2)

    def scaled_by_a_size(self, x):
        return self.layer(x) * x.shape[1] + self.layer(x) / x.shape[0] ** 0.5

    def sizes_are_results(self, x):
        return (y := self.layer(x)), y.shape[1] * 1009, y.numel()

    def longer_and_shorter(self, x):
        return self.layer(torch.cat([x, x[:, :1]], 1)), self.layer(x[:, 1:].contiguous()), self.layer(x[:, ::2].clone())

    def after_a_slice(self, x):
        return self.layer((x @ self.square)[:, 1:] + 1)

    def filled_up(self, x):
        return self.layer(x.new_ones(x.shape[0], 64 - x.shape[1], 16) * x[:, :1])

    def rounded_up(self, x):
        return self.layer(x[:, : math.ceil(x.shape[1] / 3)].contiguous())

    def in_halves(self, x):
        return self.norm(self.layer(x[:, : x.shape[1] // 2 * 2].reshape(-1, 2, 16)))

    def a_weight_both_ways(self, x):
        return x @ self.square @ self.square.T

    def sequence_first(self, x):
        return self.layer(x.transpose(0, 1).contiguous()), self.mha(x, x, x, need_weights=False)[0]

    def results_in_the_middle(self, x):
        y = self.layer(x)
        return y.flatten(0, 1), self.norm(y), self.norm(self.norm(y) + y.sin())

    def sliding_window(self, x):
        at, q = torch.arange(x.shape[1]), x.unflatten(2, (2, 8)).transpose(1, 2)
        return functional.scaled_dot_product_attention(q, q, q, (at[:, None] >= at) & (at[:, None] - at < 8))

    def keys_of_another_length(self, x):
        q = x.unflatten(2, (2, 8)).transpose(1, 2)
        return functional.scaled_dot_product_attention(q, *[torch.cat([q, q[:, :, :2]], 2)] * 2)

    def scores_along_the_length(self, x):
        return (self.layer(x) @ self.layer(x).mT).softmax(-1)


@pytest.mark.parametrize("name", [name for name in vars(Shapes) if not name.startswith("_")])
def test_sizes_may_be_used_in_any_way(compiled, name):
    torch.manual_seed(0)
    function, rng = getattr(Shapes().eval(), name), random.Random(0)
    fast = compiled(function, dynamic=True)
    for shape in [(3, 6), *((rng.randint(2, 5), rng.randint(6, 40)) for _ in range(8))]:
        assert_same(fast(x := torch.randn(*shape, 16)), function(x))
    assert all(".." in name for name in hits()) and hits()
    assert len(tunefarm.backend_reports()) <= 3
    assert ("cannot have a range" in reasons()) == (name == "scores_along_the_length")


def test_a_race_keeps_to_sizes_that_the_graph_can_have(compiled):
    layer, norm = nn.Linear(16, 24), nn.LayerNorm(24)

    def in_pieces(x):
        return norm(layer(x)).view(-1, 64, 24)

    assert_same(compiled(in_pieces, compare=True, dynamic=True)(x := torch.randn(4, 32, 16)), in_pieces(x))
    assert all(use.speed_up for use in tunefarm.backend_reports()[-1].kernels) and statuses()


def test_a_race_at_one_row_does_not_decide_for_the_whole_range(compiled, monkeypatch):
    speed_ups = iter([0.5, 2.0])
    monkeypatch.setattr(planning, "speed_up", lambda *_, **__: next(speed_ups))
    fast, found = compiled(nn.Linear(8, 16), compare=True, dynamic=True), []
    for shape in ((1, 1), (2, 9), (1, 9)):
        fast(torch.randn(*shape, 8))
        found += statuses()
    assert found == ["slower", "hit", "hit"]


def test_a_plan_is_not_used_where_a_size_that_it_takes_to_be_positive_is_not(compiled):
    layer = nn.Linear(16, 24)

    def with_the_rest(x):
        return layer(x), (x[:, 4:] + 1).flatten(1)

    fast = compiled(with_the_rest, dynamic=True)
    for length in (9, 5, 4, 3, 6):
        assert_same(fast(x := torch.randn(2, length, 16)), with_the_rest(x))


def test_a_width_that_varies_gets_a_range_for_each_value(compiled):
    fast = compiled(lambda x: x.softmax(-1), dynamic=True)
    for rows, columns in ((3, 8), (5, 9), (7, 8)):
        assert_same(fast(x := torch.randn(rows, columns)), x.softmax(-1))
    assert [one.kernels[0].workload for one in tunefarm.backend_reports()] == [
        f"softmax 1..16384 {one}" for one in (8, 9)
    ]


def test_bounds_are_pytorchs_where_it_has_them_and_a_larger_call_widens_a_range(farm, rig, packs):
    rig.add_agent()
    layer, x = nn.Linear(8, 16), torch.randn(3, 5, 8)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=4)
    torch._dynamo.mark_dynamic(x, 1, min=2, max=10)
    fast = compile_with(layer, dynamic=None, trials=1)
    assert_same(fast(x), layer(x))
    assert [one.workload for one in farm.cache()] == ["matmul 1..40 16 8 --epilogue bias --constant b"]
    torch.compiler.reset()
    fast = compile_with(layer, trials=1)
    for rows in (40, 7, 41, 7, 300):
        assert_same(fast(x := torch.randn(rows, 8)), layer(x))
        assert statuses() == {"hit"}
    assert [job.workload.split()[1] for job in farm.jobs()] == ["1..16384", "1..40"]
    assert [copy() is not None for copy in packs] == [False, True]


def test_the_cache_and_a_bundle_serve_their_range_and_pytorch_the_rest(farm, rig, packs, tmp_path):
    rig.add_agent()
    layer, workload = nn.Linear(8, 16), tunefarm.matmul(range(1, 33), 16, 8, epilogue="bias", constant="b")
    farm.tune(workload, trials=1)
    farm.export(workload, tmp_path / "out")
    for options in ({}, {"bundle": tmp_path / "out"}, {"dynamic": False}):
        torch.compiler.reset()
        tunefarm.refresh()
        fast, found, packs[:] = compile_with(layer, **options), [], []
        for rows in (50, 20, 1, 32):
            assert_same(fast(x := torch.randn(rows, 8)), layer(x))
            found += statuses()
        assert (found, len(packs)) == (["miss", "hit", "hit", "hit"], 1)


def test_kernels_that_were_tuned_for_single_sizes_still_serve_a_symbolic_graph(farm, rig):
    rig.add_agent()
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16))
    farm.tune(tunefarm.layernorm(range(1, 33), 16), trials=1)
    farm.tune(tunefarm.matmul(12, 16, 8, epilogue="bias", constant="b"), trials=1)
    assert_same(compile_with(model)(x := torch.randn(12, 8)), model(x))
    assert statuses() == {"hit"}


@pytest.mark.parametrize("way", ["cache", "bundle", "background"])
def test_a_miss_hides_no_kernel_that_is_tuned_for_other_sizes(farm, rig, tmp_path, way):
    rig.add_agent()
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16))
    products = [tunefarm.matmul(rows, 16, 8, epilogue="bias", constant="b") for rows in (range(1, 41), 48)]
    for workload in (tunefarm.layernorm(range(1, 101), 16), *products):
        farm.tune(workload, trials=1)
        farm.export(workload, tmp_path / "out")
    fast = compile_with(
        model, **{"bundle": {"bundle": tmp_path / "out"}, "background": {"background": True}}.get(way, {})
    )

    def serves(rows, expected):
        assert_same(fast(x := torch.randn(rows, 8)), model(x))
        return sorted(use.status for use in tunefarm.backend_reports()[-1].kernels) == expected

    for rows, expected in ((50, ["hit", "miss"]), (35, ["hit", "hit"]), (51, None), (48, ["hit", "hit"])):
        until(lambda rows=rows, expected=expected: serves(rows, expected) or expected is None)
    planned = len(tunefarm.backend_reports())
    for rows in (51, 52, 77, 48, 100):
        serves(rows, None)
    assert len(tunefarm.backend_reports()) <= planned + (way == "background")


def test_a_forked_child_asks_for_what_its_parent_was_waiting_for(one_thread, monkeypatch):
    asked = []
    monkeypatch.setattr(Background, "add", lambda _, task: asked.append(task))
    with torch.no_grad():
        (fast := compile_with(nn.Linear(8, 16), trials=1, background=True))(x := torch.randn(5, 8))
        if (child := os.fork()) == 0:
            try:
                fast(x)
            finally:
                os._exit(len(asked))
    assert (len(asked), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == (1, 2)


@pytest.mark.parametrize("dynamic", [True, False])
def test_in_the_background_pytorch_serves_until_the_kernel_takes_over(farm, rig, dynamic):
    fast = compile_with(layer := nn.Linear(8, 16), dynamic, trials=1, background=True)
    for _ in range(3):  # The farm has no device, so a call that waited for it would never return.
        assert_same(fast(x := torch.randn(5, 8)), layer(x))
    assert statuses() == {"miss"} and len(tunefarm.backend_reports()) == 1
    until(farm.jobs)
    rig.add_agent()
    until(lambda: (assert_same(fast(x), layer(x)), statuses())[1] == {"hit"})
    assert len(farm.jobs()) == 1


def test_in_the_background_a_farm_that_fails_is_reported_and_breaks_no_call(one_thread, monkeypatch, caplog):
    monkeypatch.setenv("TUNEFARM_TRACKER", "no address")
    with torch.no_grad(), caplog.at_level(logging.WARNING, "tunefarm"):
        assert_same(
            compile_with(layer := nn.Linear(8, 16), trials=1, background=True)(x := torch.randn(5, 8)), layer(x)
        )
        until(lambda: "got no kernels in the background" in caplog.text)
