"""The tracker's metrics, as Prometheus reads them."""

from prometheus_client import disable_created_metrics, generate_latest

from tunefarm_tracker import metrics
from tunefarm_tracker.context import Parts
from tunefarm_tracker.jobs.manager import Jobs

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def scrape(parts: Parts, jobs: Jobs) -> bytes:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    _read_gauges(parts, jobs)
    return generate_latest(metrics.REGISTRY)


def _read_gauges(parts: Parts, jobs: Jobs) -> None:
    for gauge in (metrics.DEVICES, metrics.LEASES, metrics.QUEUED):
        gauge.clear()
    scheduler = parts.fleet.scheduler
    for member in scheduler.members.values():
        family = metrics.family(member.device.target)
        metrics.DEVICES.labels(family, member.state).inc()
        metrics.LEASES.labels(family).inc(bool(member.lease))
        metrics.QUEUED.labels(family)
    for queue in (queue for lane in scheduler.lanes.values() for queue in lane.queues):
        metrics.QUEUED.labels(metrics.family(queue.problem.target)).inc(len(queue.waiting))
    waiting = jobs.waiting_for_devices()
    metrics.JOBS.labels("waiting").set(waiting)
    metrics.JOBS.labels("running").set(len(jobs.running) - waiting)
    metrics.STORE_UP.set(not parts.database.trouble)
