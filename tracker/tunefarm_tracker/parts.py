"""The parts of a tracker that every job uses."""

from dataclasses import dataclass

from tunefarm_tracker.cache import Cache
from tunefarm_tracker.fleet import Fleet
from tunefarm_tracker.learner import Learner
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.workers import Workers


@dataclass(frozen=True)
class Parts:
    database: Database
    workers: Workers
    fleet: Fleet
    learner: Learner
    cache: Cache
