"""For any workload that a tracker admits, a space, its default, its explanation and its source cost little."""

import contextlib
import json
import random
import signal

import pytest

import tunefarm
from tests.support.jobs import scale_job
from tests.support.kernels import made_up_target
from tunefarm.core.gpus import Limits, catalogued, gpu_target
from tunefarm.core.target import Problem
from tunefarm.explaining.trials import predicted_effects
from tunefarm.kernels.backends import MAX_SOURCE_BYTES, space_for
from tunefarm.wire.limits import MAX_HEAD_DIMENSION, MAX_THREADS, admitted_workload

SIZES = [1, 1, 1, 2, 3, 64, 128, 4093, 65536, 10**6 + 3, 10**9, 2**31 - 1, 2**32, 10**12, 2**48]
TARGETS = [made_up_target("avx512"), made_up_target("neon"), catalogued("v100"), catalogued("sm_90")]
SMALLEST_GPU = gpu_target("small", 75, 1, Limits(48 << 10, 48 << 10, 1024, 1))


@contextlib.contextmanager
def bounded_cost(about):
    """Counts processor time, which a busy host does not stretch. The limit is many times what is needed."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"{about} takes too long"))
    signal.setitimer(signal.ITIMER_VIRTUAL, 30)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def explore(spec, target):
    space = space_for(Problem(admitted_workload(json.dumps(spec)), target))
    config = space.default()
    assert space.describe(config)
    predicted_effects(space, config)
    assert len(space.render(config).text) < MAX_SOURCE_BYTES


def random_spec(rng, target):
    def size():
        return rng.choice(SIZES)

    def ranged():
        return size() if rng.random() < 0.75 else f"{rng.choice(SIZES[:8])}..{rng.choice(SIZES[8:12])}"

    def some(**options):
        return {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.4}

    depth = rng.choice([2, 64, 512, MAX_HEAD_DIMENSION])
    product = {"equation": "bmk,bkn->bmn", "sizes": {"b": ranged(), "m": ranged(), "n": size(), "k": size()}}
    linear = {"equation": "mk,kn->mn", "sizes": {"m": ranged(), "n": size(), "k": size()}}
    masks = some(keys=[ranged()], kv_heads=[1], causal=[True], mask=[True])
    specs = [
        {"operator": "einsum", **product, **some(epilogue=["bias,gelu"])},
        {"operator": "einsum", **linear, **some(constant="b", weights=["int4", "float16"])},
        {"operator": "attention", "sizes": [ranged(), size(), ranged(), depth], **masks},
        {"operator": rng.choice(["softmax", "layernorm"]), "sizes": [ranged(), size()]},
        {"operator": "rotary", "sizes": [ranged(), size(), depth]},
    ]
    threads = {} if target.kind.accelerator else some(threads=[3360, MAX_THREADS])
    return {**rng.choice(specs), **some(dtype=["float16"]), **threads}


@pytest.mark.parametrize("target", [*TARGETS, SMALLEST_GPU], ids=lambda target: target.name)
def test_extreme_sizes_of_every_operator(target):
    rng, admitted = random.Random(target.name), 0
    for spec in (random_spec(rng, target) for _ in range(50)):
        with bounded_cost(spec), contextlib.suppress(tunefarm.InputError):
            explore(spec, target)
            admitted += 1
    assert admitted > 10


def test_very_many_heads_on_one_kv_head():
    with bounded_cost("it"):
        explore(tunefarm.attention(2, 2**48, 1, 1, keys=64, kv_heads=1, causal=True).to_spec(), catalogued("v100"))


@pytest.fixture
def own_kernel(tmp_path):
    return tunefarm.read_job(scale_job(tmp_path)).to_spec()


def test_a_users_source_of_blank_lines(own_kernel):
    launch = {"grid": [1], "block": [1]}
    with bounded_cost("it"):
        explore({**own_kernel, "language": "cuda", "launch": launch, "source": "\n" * 10**6 + "x"}, catalogued("t4"))


MANY = {f"p{number}": list(range(16)) for number in range(100)}
LONG = f"max({', '.join(['step * p0 + p1'] * 240)})"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"parameters": {"step": [1], **MANY}, "restrictions": [f"{LONG} >= 0"] * 3 + [f"{LONG} < 0"]}, "no schedule"),
        ({"parameters": {"step": "[x for x in range(999) for y in range(300) if x == y]"}}, "as lists"),
        ({"restrictions": [f"{number} + step" for number in range(200_000)]}, "simplify them"),
        ({"arguments": [{}] * 200_000}, "at most 128"),
        ({"flags": ["-D" + "A" * 10**6]}, "a flag may have"),
        (
            {"language": "c++", "source": "#include <a>\n;\n" * 65_000, "parameters": {"step": [1], **MANY}},
            "each header once",
        ),
        ({"flags": [[]] * 10**6}, "give shorter lists"),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_a_users_kernel_that_would_cost_much_is_refused(own_kernel, changes, words):
    with bounded_cost(words), pytest.raises(tunefarm.InputError, match=words):
        explore({**own_kernel, **changes}, made_up_target())
