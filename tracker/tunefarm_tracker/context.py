"""The components of a tracker that its jobs, services and pages share."""

from dataclasses import dataclass

from tunefarm_tracker.cache.queries import Cache
from tunefarm_tracker.fleet.dispatch import Fleet
from tunefarm_tracker.learning.learner import Learner
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.workers.pool import Workers


@dataclass(frozen=True)
class TrackerContext:
    database: Database
    workers: Workers
    fleet: Fleet
    learner: Learner
    cache: Cache
