import contextlib
import sqlite3
import warnings

import numpy as np
import pytest

import tunefarm
from tests.support.einsums import assert_right
from tests.support.kernels import made_up_target
from tunefarm.core.target import Problem
from tunefarm.runtime.host import cpu_target
from tunefarm_tracker.workers import tasks

TUNED = tunefarm.bmm(2, 384, 48, 32)


@pytest.fixture
def tuned(rig):
    rig.add_puppet(target=cpu_target()).serve()
    rig.farm.tune(TUNED, trials=2)
    return rig


def check(kernel):
    inputs = kernel.workload.make_inputs(np.random.default_rng(0))
    assert_right(kernel.workload, inputs, kernel(*inputs))


def sql(rig, statement):
    with contextlib.closing(sqlite3.connect(rig.database, timeout=30)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_a_near_size_gets_a_valid_schedule_that_is_marked_unverified(tuned):
    near, starts = tunefarm.bmm(2, 385, 48, 32), tuned.workers.starts
    answer = tuned.farm.query(near)
    assert (answer.match, answer.verified, answer.latency_us, answer.neighbour) == ("nearest", False, None, str(TUNED))
    for strict in (lambda: tuned.farm.query(near, exact=True), lambda: tuned.farm.load(near)):
        with pytest.raises(tunefarm.CacheMissError, match="tunefarm tune bmm 2 385 48 32"):
            strict()
    check(tuned.farm.load(near, allow_unverified=True))
    assert tuned.workers.starts == starts


def test_a_far_size_or_another_dtype_is_predicted(tuned):
    for workload in (tunefarm.bmm(2, 3, 900, 700), tunefarm.bmm(2, 384, 48, 32, dtype="float16")):
        answer = tuned.farm.query(workload)
        assert (answer.match, answer.origin, answer.verified, answer.latency_us) == (
            "predicted",
            "predicted",
            False,
            None,
        )
        check(tuned.farm.load(workload, allow_unverified=True))


def test_another_spelling_is_an_exact_hit_with_its_own_shapes(tuned):
    kernel = tuned.farm.load(tunefarm.einsum("xhmk,xhkn->xhmn", x=1, h=2, m=384, n=48, k=32))
    assert kernel.schedule.match == "exact"
    check(kernel)


def test_a_family_prefers_an_exact_hit_on_any_of_its_targets(rig):
    other = made_up_target(model="2")
    rig.add_puppet(), rig.add_puppet("other", target=other).serve()
    rig.farm.tune(TUNED, trials=1, target=other.name)
    assert rig.farm.query(TUNED, target="CPU").target == other.name
    assert rig.farm.query(TUNED, target=made_up_target().name).match == "predicted"


@pytest.mark.parametrize("damaged", ["binary", "source", "binary FROM entries UNION SELECT source"])
def test_a_damaged_artifact_is_rebuilt_with_one_warning(tuned, damaged):
    sql(tuned, f"UPDATE artifacts SET content = substr(content, 1, 99) WHERE digest IN (SELECT {damaged} FROM entries)")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check(tuned.farm.load(TUNED))
    assert ["rebuilt" in str(warning.message) for warning in caught] == [True]


def test_a_kernel_that_cannot_be_rebuilt_to_the_same_bytes_leaves_the_cache(tuned):
    sql(tuned, "UPDATE entries SET binary = 'the digest from another compiler'")
    with pytest.raises(tunefarm.CacheMissError, match="damaged"):
        tuned.farm.load(TUNED)
    assert tuned.farm.cache() == []


def test_an_entry_from_an_older_template_stays_exact(tuned):
    sql(tuned, "UPDATE entries SET version = 0, config = '{\"old_knob\": 1}'")
    assert tuned.farm.query(TUNED).config == {"old_knob": 1}
    check(tuned.farm.load(TUNED))
    assert tuned.farm.query(tunefarm.bmm(2, 385, 48, 32)).match == "predicted"
    assert tuned.farm.tune(TUNED, trials=1).best.config == {"old_knob": 1}


def test_a_neighbours_schedule_is_not_served_where_it_suits_far_less_than_the_default(rig, monkeypatch):
    """Fourteen rows that lie 4 KB apart overflow one set of the L1 cache."""
    theirs, tall = tunefarm.matmul(224, 8, 1000), {"tile_rows": 14, "tile_vectors": 1, "vectorise": "columns"}
    space = tasks.space_of(Problem(theirs, made_up_target()))
    monkeypatch.setattr(space, "_default", space.adapt({**space.default(), **tall, "pack_left": False}))
    rig.add_puppet().serve()
    rig.farm.tune(theirs, trials=1)
    assert [rig.farm.query(tunefarm.matmul(224, 8, depth)).match for depth in (1001, 1024)] == ["nearest", "predicted"]
