"""The tracker's metrics, as Prometheus reads them."""

from prometheus_client import disable_created_metrics, generate_latest

from tunefarm_tracker import metrics
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.manager import Jobs

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def scrape(context: TrackerContext, jobs: Jobs) -> bytes:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    _read_gauges(context, jobs)
    return generate_latest(metrics.REGISTRY)


def _read_gauges(context: TrackerContext, jobs: Jobs) -> None:
    for gauge in (metrics.DEVICES, metrics.LEASES, metrics.QUEUED):
        gauge.clear()
    scheduler = context.fleet.scheduler
    for member in scheduler.members.values():
        device_class = metrics.device_class(member.device.target)
        metrics.DEVICES.labels(device_class, member.state).inc()
        metrics.LEASES.labels(device_class).inc(bool(member.lease))
        metrics.QUEUED.labels(device_class)
    for queue in (queue for lane in scheduler.lanes.values() for queue in lane.queues):
        metrics.QUEUED.labels(metrics.device_class(queue.problem.target)).inc(len(queue.waiting))
    waiting = jobs.waiting_for_devices()
    metrics.JOBS.labels("waiting").set(waiting)
    metrics.JOBS.labels("running").set(len(jobs.running) - waiting)
    metrics.STORE_UP.set(not context.database.trouble)
