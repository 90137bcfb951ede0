"""Prometheus misses the first increase of a series that does not exist until then."""

import runpy

import pytest

import tunefarm
from tests.support.programs import until
from tunefarm.core.trial import Outcome
from tunefarm_agent.agent import Agent
from tunefarm_agent.devices import find_cpu
from tunefarm_agent.metrics import AgentMetrics
from tunefarm_tracker import metrics


def counts(collector):
    families = [family for family in collector.collect() if family.type in ("counter", "histogram")]
    samples = [one for family in families for one in family.samples if one.name.startswith("tunefarm")]
    return {(one.name, *one.labels.values()): one.value for one in samples if not one.name.endswith("_created")}


def test_every_series_that_a_tracker_counts_was_there_at_zero(rig):
    fresh, workload = counts(runpy.run_path(metrics.__file__)["REGISTRY"]), tunefarm.matmul(48, 80, 40)
    rig.add_puppet().serve()
    with pytest.raises(tunefarm.CacheMissError):
        rig.farm.query(workload, exact=True)
    rig.farm.query(workload), rig.farm.tune(workload, trials=2), rig.farm.query(workload)
    rig.farm.query(tunefarm.matmul(48, 80, 48)), rig.farm.submit(workload, target="t4").cancel()
    with pytest.raises(tunefarm.AccessDeniedError):
        rig.connect_as("reader").submit(workload)
    until(lambda: not rig.tracker.busy)
    assert set(fresh.values()) == {0}
    assert counts(metrics.REGISTRY).keys() - fresh.keys() == set()


def test_an_agents_counters_start_at_zero():
    fresh = counts(AgentMetrics([Agent("127.0.0.1:1", lambda: "unused", find_cpu())]))
    assert set(fresh.values()) == {0} and len(fresh) == len(Outcome) + 1
