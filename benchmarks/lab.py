"""A running farm, the ways to break it, and the audit of what it kept."""

import contextlib
import random
import resource
import threading
import time
from collections import Counter

import psutil
from sqlalchemy import select

import tunefarm
from benchmarks.daemons import TOKEN, Daemon, Tracker
from benchmarks.made_up import write_recording
from tests.support.commands import living
from tests.support.programs import until
from tunefarm.core.recording import Recorded
from tunefarm_tracker.fleet.scheduler import SILENCE_S
from tunefarm_tracker.store import schema
from tunefarm_tracker.store.location import Location


class Lab:
    """A tracker with its Ray, a CPU agent and three replay agents. On PostgreSQL, a second tracker stands by."""

    def __init__(self, folder, postgres, seed, replayed_trials):
        self._trials = {"cpu": 12, "recording": replayed_trials}
        self.folder, self.rng, self._postgres = folder, random.Random(seed), postgres
        self.url = postgres.new_database() if postgres else f"sqlite:///{folder}/farm.db"
        self.acknowledged, self.processes, self.complaints, self.budgets = Counter(), set(), [], {}
        self._timers, self._open, self._submitted, self._statuses, self._quarantines = [], {}, 0, [], []
        self.trackers = [Tracker(self, name, postgres) for name in ("first", "second")[: 2 if postgres else 1]]
        address = ",".join(tracker.front.address for tracker in self.trackers)
        replay = ("--device", f"replay:{write_recording(folder, 5)}", "--replay-delay", 0.15)
        devices = {"cpu": ("--device", "cpu"), **{name: (*replay, "--name", name) for name in ("one", "two", "three")}}
        self.agents = [Daemon(self, name, "agent", "--tracker", address, *words) for name, words in devices.items()]
        self.farm = tunefarm.connect(address, token=TOKEN)

    @property
    def tracker(self):
        return next((one for one in self.trackers if one.role == "serving"), self.trackers[0])

    @property
    def standby(self):
        """This is the tracker that stands by, if the other serves."""
        roles = {one.role: one for one in self.trackers}
        return roles.get("standing by") if "serving" in roles else None

    def hear(self, line):
        if line["message"] == "the tracker has recorded the results":
            self.acknowledged.update((line["job"], trial) for trial in line["trials"])
        elif line["message"].startswith("quarantined"):
            self._quarantines.append(line)
        elif "traceback" in line or line["message"].startswith("Traceback"):
            self.complaints.append(line)

    def submit(self, workload, target, trials):
        self._submitted += 1
        job = self.farm.submit(workload, target=target, trials=trials)
        self.budgets[job.id] = trials
        return job

    def keep_jobs_running(self):
        with contextlib.suppress(tunefarm.UnreachableError):
            for kind, trials in self._trials.items():
                if kind not in self._open or self._open[kind].info().state not in ("queued", "running"):
                    workload = tunefarm.matmul(8 + self._submitted, 48, 32) if kind == "cpu" else Recorded("made_up")
                    self._open[kind] = self.submit(workload, kind, trials)

    def await_progress(self):
        """Waits for a new result, so that the next fault meets a farm that is at work."""
        before = len(self.acknowledged)

        def has_progressed():
            for daemon in (*self.trackers, *self.agents):
                assert daemon.process.poll() is None, f"it has exited by itself:\n{''.join(daemon.last_lines)}"
            self.keep_jobs_running()
            time.sleep(0.1)
            return len(self.acknowledged) > before

        self.wait_for(has_progressed, 120)

    @contextlib.contextmanager
    def killed(self, tracker):
        """Like the next three, it breaks a tracker for as long as the block lasts, and yields the standby."""
        standby = self.standby
        tracker.kill()
        try:
            yield standby
        finally:
            tracker.start()

    @contextlib.contextmanager
    def frozen(self, tracker):
        standby = self.standby
        tracker.process.suspend()
        try:
            yield standby
        finally:
            tracker.process.resume()

    def isolated(self, tracker):
        return self._partitioned(tracker.proxies)

    def cut_off_from_store(self, tracker):
        return self._partitioned(tracker.proxies[:1])

    def kill_tracker(self):
        if self._postgres and not self.standby:
            return False
        with self.killed(self.tracker):
            return True

    def freeze_tracker(self):
        return self._fail_over(self.frozen)

    def partition_tracker(self):
        return self._fail_over(self.rng.choice([self.isolated, self.cut_off_from_store]))

    def step_clock(self):
        """Sets a process's wall clock right or wrong by up to a month, so that it steps back as often as forward."""
        daemon = self.rng.choice([self.tracker, self.tracker, self.rng.choice(self.agents + self.trackers)])
        daemon.set_clock(round(self.rng.uniform(-1, 1) * self.rng.choice([10, 3600, 30 * 86400])))
        return True

    def kill_agent(self):
        if agent := self._victim(self.agents):
            agent.kill()
            agent.start()
        return bool(agent)

    def kill_child(self):
        return bool(agent := self._victim(self.agents[:1])) and self._kill_one(agent.descendants())

    def kill_ray_worker(self):
        workers = []
        for process in self.tracker.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith(("ray::_call", "ray::IDLE")):
                    workers.append(process)
        return self._kill_one(workers)

    def pause_agent(self):
        if sum(agent.paused for agent in self.agents) > 1 or not (agent := self._victim(self.agents)):
            return False
        agent.process.suspend()
        agent.paused = True

        def resume():
            agent.process.resume()
            agent.paused = False

        self._timers.append(threading.Timer(SILENCE_S + 2, resume))
        self._timers[-1].start()
        return True

    def cut_connections(self):
        return self.tracker.front.cut()

    def restart_postgresql(self):
        if not self.standby:  # A tracker that is starting would exit, and say that it cannot open its store.
            return False
        self._postgres.stop()
        time.sleep(self.rng.random())
        self._postgres.start()
        return True

    def make_read_only(self):
        if not self.standby:
            return False
        self._postgres.set_read_only(True)
        time.sleep(0.5 + self.rng.random())
        self._postgres.set_read_only(False)
        return True

    def fill_store(self):
        """Limits the size of the tracker's files, until it says that it cannot write."""
        if not self.tracker.has_ray:  # A Ray that is starting would inherit the limit, and keep it.
            return False
        limits = self.tracker.process.rlimit(resource.RLIMIT_FSIZE)
        self.tracker.process.rlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            self.submit(Recorded("made_up"), "recording", 1)
        except tunefarm.UnreachableError as error:
            time.sleep(self.rng.random())
            return "cannot be written to" in str(error)
        finally:
            self.tracker.process.rlimit(resource.RLIMIT_FSIZE, limits)
        return False

    def await_jobs(self):
        def all_ended():
            time.sleep(0.5)
            with contextlib.suppress(tunefarm.UnreachableError):
                jobs = self.farm.jobs()
                return all(job.state not in ("queued", "running") for job in jobs) and jobs

        return self.wait_for(all_ended, 240)

    def close(self):
        for timer in self._timers:
            timer.join()
        self.farm.close()
        standbys_first = sorted(self.trackers, key=lambda tracker: tracker.role == "serving")
        self._statuses = [daemon.stop() for daemon in (*self.agents, *standbys_first)]
        for proxy in (proxy for tracker in self.trackers for proxy in tracker.proxies):
            proxy.close()

    def audit(self, ended):
        """Returns totals, and what went wrong. It is given the ended jobs, once the farm has been closed."""
        with contextlib.suppress(AssertionError):
            until(lambda: not living(self.processes), 20)
        trials, jobs = stored_trials(self.url), {job.job: job for job in ended}
        measured = Counter((trial.problem, trial.schedule) for trial in trials if trial.outcome != "lost")
        unacknowledged = sorted(jobs.keys() - self.budgets.keys())
        wrong = {
            "acknowledged jobs lost": self.budgets.keys() - jobs.keys(),
            "jobs made twice": unacknowledged[self._submitted - len(self.budgets) :],
            "jobs that did not end as done": [job for job in ended if job.state != "done"],
            "jobs with more or fewer trials than asked": [
                job for job in ended if sum(job.outcomes.values()) != job.trials
            ],
            "jobs that are done and have no result": [job for job in ended if job.state == "done" and not job.best],
            "acknowledged trials lost": self.acknowledged.keys() - {(trial.job, trial.id) for trial in trials},
            "trials acknowledged twice": [trial for trial, count in self.acknowledged.items() if count > 1],
            "schedules recorded twice": [schedule for schedule, count in measured.items() if count > 1],
            "sound candidates blamed": [trial.message for trial in trials if trial.outcome not in ("ok", "lost")],
            "sound devices quarantined": self._quarantines,
            "processes left": living(self.processes),
            "unclean exits": list(filter(None, self._statuses)),
            "tracebacks": self.complaints,
        }
        totals = {"jobs": len(jobs), "trials": len(trials), "acknowledged to agents": len(self.acknowledged)}
        return {**totals, "given up as lost": sum(trial.outcome == "lost" for trial in trials)}, wrong

    def wait_for(self, condition, seconds):
        try:
            return until(condition, seconds)
        except AssertionError as error:
            for tracker in self.trackers:
                error.add_note(f"A tracker's last lines:\n{''.join(tracker.last_lines)}")
            with contextlib.suppress(tunefarm.UnreachableError):
                error.add_note(f"{[job for job in self.farm.jobs() if job.state != 'done']}\n{self.farm.devices()}")
            raise

    @contextlib.contextmanager
    def _partitioned(self, proxies):
        standby = self.standby
        for proxy in proxies:
            proxy.partition()
        try:
            yield standby
        finally:
            for proxy in proxies:
                proxy.heal()

    def _fail_over(self, fault):
        if not self.standby:
            return False
        with fault(self.tracker) as standby:
            self.wait_for(lambda: standby.role == "serving", 120)
        return self.wait_for(lambda: self.standby, 120)

    def _victim(self, agents):
        if not (ready := [agent for agent in agents if agent.recovered and not agent.paused]):
            return None
        (agent := self.rng.choice(ready)).recovered = False
        return agent

    def _kill_one(self, processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            if processes := living(processes):
                victim = self.rng.choice(processes)
                victim.kill()
                return True
        return False


def stored_trials(url):
    engine, trials = Location.named(url).engine(), schema.trials
    with engine.connect() as connection:
        rows = connection.execute(select(trials).where(trials.c.outcome.is_not(None))).all()
    engine.dispose()
    return rows


def report(store, totals, wrong):
    """Prints the findings, and says whether anything went wrong."""
    print(f"{store}: {', '.join(f'{name} {count}' for name, count in totals.items())}")
    for name, found in wrong.items():
        print(f"  {name}: {len(found)}", *list(found)[:3], flush=True)
    return any(wrong.values())
