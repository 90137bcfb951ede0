"""The tracker's Prometheus metrics. No label takes a name that a user or an agent chose, so their number is bounded."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tunefarm.core.target import DEVICE_CLASSES, RECORDING, Target
from tunefarm.core.trial import Outcome
from tunefarm.kernels.backends import TEMPLATES

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_QUICK = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)
_SLOW = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"tunefarm_{name}", meaning, labels, registry=REGISTRY)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"tunefarm_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(f"tunefarm_{name}", meaning, labels, registry=REGISTRY, buckets=buckets)


JOBS = _gauge("jobs", "Unfinished jobs", "state")
JOBS_ENDED = _counter("jobs_ended", "Jobs that have ended", "state")
QUEUED = _gauge("queued_trials", "Built candidates that wait for a device", "family")
LEASES = _gauge("leases", "Leases that are out", "family")
LEASES_ENDED = _counter("leases_ended", "Leases that were finished, returned with no blame, or lost", "family", "end")
TRIALS = _counter("trials", "Trials recorded", "family", "outcome")
DEVICES = _gauge("devices", "Known devices", "family", "state")
BUSY_SECONDS = _counter("device_busy_seconds", "Time that devices have spent on leases", "family")
QUARANTINES = _counter("quarantines", "Devices that were quarantined")
COMPILE_SECONDS = _histogram("compile_seconds", "Build time, with the wait for a worker", _SLOW, "family")
SEARCH_SECONDS = _histogram("search_seconds", "Time to choose a batch of candidates", _SLOW)
RPCS = _counter("rpcs", "Calls answered", "method", "code")
RPC_SECONDS = _histogram("rpc_seconds", "Call latency; Sync and GetJob wait on purpose", _QUICK, "method")
QUERIES = _counter("cache_queries", "Queries, by the match that they got", "match")
MODEL_QUALITY = _gauge("model_pairs_in_order", "Ranking quality at the last training", "template", "of")
MODELS = _counter("models", "Models trained or imported", "state")
STORE_UP = _gauge("store_up", "1 unless the last write failed")
STORE_FAILURES = _counter("store_failures", "Commits that failed because the store was away or full")
COMMIT_SECONDS = _histogram("store_commit_seconds", "Time to commit one group of writes", _QUICK)


def device_class(target: Target) -> str:
    return name if (name := target.device_class) in (*DEVICE_CLASSES, RECORDING) else "other"


def template(name: str) -> str:
    """Returns a template's label. Recorded kernels share one, since users name them."""
    return name if name in TEMPLATES else "other"


def count_lease(target: Target, end: str, seconds: float) -> None:
    LEASES_ENDED.labels(device_class(target), end).inc()
    BUSY_SECONDS.labels(device_class(target)).inc(max(0, seconds))


def count_trials(target: Target, outcomes: Iterable[Outcome]) -> None:
    for outcome in outcomes:
        TRIALS.labels(device_class(target), outcome).inc()
