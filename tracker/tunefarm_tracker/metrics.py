"""The tracker's Prometheus metrics. No label takes a name that a user or an agent chose, so their number is bounded."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tunefarm.core.target import DEVICE_CLASSES, RECORDING, Target
from tunefarm.core.trial import Outcome
from tunefarm.kernels.backends import TEMPLATES
from tunefarm.wire.channel import STATUS_CODES
from tunefarm_api.v1 import admin_pb2, cache_pb2, fleet_pb2, jobs_pb2, models_pb2, sharing_pb2

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_QUICK = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)
_SLOW = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
_FAMILIES = (*DEVICE_CLASSES, RECORDING, "other")
_LEASE_ENDS = ("finished", "returned", "lost")
_MATCHES = ("exact", "range", "nearest", "predicted", "miss")
_CODES = ("OK", "CANCELLED", "INTERNAL", *(code.name for code in STATUS_CODES.values()))
_METHODS = [
    method.name
    for module in (admin_pb2, cache_pb2, fleet_pb2, jobs_pb2, models_pb2, sharing_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]

Labelled = TypeVar("Labelled", Counter, Histogram)


def _from_zero(metric: Labelled, labels: Mapping[str, Iterable[str]]) -> Labelled:
    """Makes every series at once. Prometheus sees no increase in one that first appears above zero."""
    for values in itertools.product(*labels.values()) if labels else ():
        metric.labels(*values)
    return metric


def _counter(name: str, meaning: str, **labels: Iterable[str]) -> Counter:
    return _from_zero(Counter(f"tunefarm_{name}", meaning, list(labels), registry=REGISTRY), labels)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"tunefarm_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...], **labels: Iterable[str]) -> Histogram:
    return _from_zero(Histogram(f"tunefarm_{name}", meaning, list(labels), registry=REGISTRY, buckets=buckets), labels)


JOBS = _gauge("jobs", "Unfinished jobs", "state")
JOBS_ENDED = _counter("jobs_ended", "Jobs that have ended", state=("done", "failed", "cancelled"))
QUEUED = _gauge("queued_trials", "Built candidates that wait for a device", "family")
LEASES = _gauge("leases", "Leases that are out", "family")
LEASES_ENDED = _counter(
    "leases_ended", "Leases that were finished, returned with no blame, or lost", family=_FAMILIES, end=_LEASE_ENDS
)
TRIALS = _counter("trials", "Trials recorded", family=_FAMILIES, outcome=Outcome)
DEVICES = _gauge("devices", "Known devices", "family", "state")
BUSY_SECONDS = _counter("device_busy_seconds", "Time that devices have spent on leases", family=_FAMILIES)
QUARANTINES = _counter("quarantines", "Devices that were quarantined")
COMPILE_SECONDS = _histogram("compile_seconds", "Build time, with the wait for a worker", _SLOW, family=_FAMILIES)
SEARCH_SECONDS = _histogram("search_seconds", "Time to choose a batch of candidates", _SLOW)
RPCS = _counter("rpcs", "Calls answered", method=_METHODS, code=_CODES)
RPC_SECONDS = _histogram("rpc_seconds", "Call latency; Sync and GetJob wait on purpose", _QUICK, method=_METHODS)
QUERIES = _counter("cache_queries", "Queries, by the match that they got", match=_MATCHES)
MODEL_QUALITY = _gauge("model_pairs_in_order", "Ranking quality at the last training", "template", "of")
MODELS = _counter("models", "Models trained or imported", state=("promoted", "rejected"))
STORE_UP = _gauge("store_up", "1 unless the last write failed")
STORE_FAILURES = _counter("store_failures", "Commits that failed because the store was away or full")
COMMIT_SECONDS = _histogram("store_commit_seconds", "Time to commit one group of writes", _QUICK)

# Looking a series up by its labels costs more than counting, and these count every trial.
_TRIALS = {family: {outcome: TRIALS.labels(family, outcome) for outcome in Outcome} for family in _FAMILIES}
_LEASES_ENDED = {family: {end: LEASES_ENDED.labels(family, end) for end in _LEASE_ENDS} for family in _FAMILIES}
_BUSY_SECONDS = {family: BUSY_SECONDS.labels(family) for family in _FAMILIES}


def device_class(target: Target) -> str:
    return name if (name := target.device_class) in _FAMILIES else "other"


def template(name: str) -> str:
    """Returns a template's label. Recorded kernels share one, since users name them."""
    return name if name in TEMPLATES else "other"


def count_lease(target: Target, end: str, seconds: float) -> None:
    family = device_class(target)
    _LEASES_ENDED[family][end].inc()
    _BUSY_SECONDS[family].inc(max(0, seconds))


def count_trials(target: Target, outcomes: Iterable[Outcome]) -> None:
    counters = _TRIALS[device_class(target)]
    for outcome in outcomes:
        counters[outcome].inc()
