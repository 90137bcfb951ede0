"""Breaks a running farm in seeded ways, and then checks that nothing it acknowledged is lost or counted twice.

python -m benchmarks.faults [--faults 100] [--seed 0] [--store sqlite|postgresql]
"""

import argparse
import contextlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from pathlib import Path

import psutil
from sqlalchemy import select

import tunefarm
from benchmarks.made_up import write_recording
from tests.support.commands import COMMAND, UNCHECKED, free_port, living
from tests.support.postgres import Postgres
from tests.support.programs import until
from tests.support.proxy import Proxy
from tunefarm.core.recording import Recorded
from tunefarm_tracker.fleet.scheduler import SILENCE_S
from tunefarm_tracker.store import schema
from tunefarm_tracker.store.location import Location

TOKEN = "a-token-for-the-fault-benchmark"


class Daemon:
    """A command that is started again whenever it has been killed. Its log is kept, as JSON."""

    def __init__(self, lab, *words):
        self._lab, self._command = lab, [*COMMAND, *map(str, words), "--log-format", "json", "--verbose"]
        self._readers, self.paused, self.last_lines, self._with_ray = [], False, deque(maxlen=40), None
        self.start()

    @property
    def has_ray(self):
        return self._with_ray is self.process.stderr

    def start(self):
        self.process = psutil.Popen(
            self._command, env=self._lab.environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        self._readers.append(threading.Thread(target=self._read, args=[self.process.stderr]))
        self._readers[-1].start()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._lab.processes.update(found := self.process.children(recursive=True))
            return found
        return []

    def kill_and_start(self):
        self.descendants()
        self.process.kill()
        self.process.wait()
        self.start()

    def stop(self):
        self.descendants()
        for number in (signal.SIGCONT, signal.SIGTERM):
            with contextlib.suppress(psutil.NoSuchProcess):
                self.process.send_signal(number)
        status = self.process.wait(120)
        for reader in self._readers:
            reader.join(60)
        return status

    def _read(self, stream):
        raw = []
        with stream:
            for line in stream:
                self.last_lines.append(line.decode(errors="replace"))
                if b"Ray has started" in line:
                    self._with_ray = stream
                try:
                    self._lab.hear(json.loads(line))
                except ValueError:
                    raw.append(line.decode(errors="replace"))
        if "\nTraceback" in (text := "\n" + "".join(raw)):
            self._lab.complaints.append(text[text.index("\nTraceback") :][:4000])


class Lab:
    """A tracker with its Ray, a CPU agent and two replay agents. Agents and the client reach it through a proxy."""

    def __init__(self, folder, postgres, seed):
        self.rng, self._postgres, port = random.Random(seed), postgres, free_port()
        self.url = postgres.new_database() if postgres else f"sqlite:///{folder}/farm.db"
        self.environment = {**os.environ, "TUNEFARM_HOME": str(folder / "home"), "TUNEFARM_TOKEN": TOKEN}
        self.acknowledged, self.processes, self.complaints, self.budgets = Counter(), set(), [], {}
        self.proxy, self._timers, self._open = Proxy(port), [], {}
        self.tracker = Daemon(self, "tracker", "--listen", f"127.0.0.1:{port}", "--db", self.url, *UNCHECKED)
        replay = ("--device", f"replay:{write_recording(folder, 5)}", "--replay-delay", 0.15)
        devices = (("--device", "cpu"), (*replay, "--name", "one"), (*replay, "--name", "two"))
        self.agents = [Daemon(self, "agent", "--tracker", self.proxy.address, *device) for device in devices]
        self.farm = tunefarm.connect(self.proxy.address, token=TOKEN)
        self.kinds = [self.kill_tracker, self.kill_agent, self.kill_child, self.kill_ray_worker, self.pause_agent]
        self.kinds += [self.cut_connections, self.restart_postgresql if postgres else self.fill_store]

    def hear(self, line):
        if line["message"] == "the tracker has recorded the results":
            self.acknowledged.update((line["job"], trial) for trial in line["trials"])
        elif "traceback" in line or line["message"].startswith("Traceback"):
            self.complaints.append(line)

    def keep_jobs_running(self):
        with contextlib.suppress(tunefarm.UnreachableError):
            for kind, trials in (("cpu", 12), ("recording", 40)):
                if kind not in self._open or self._open[kind].info().state not in ("queued", "running"):
                    rows = 8 + len(self.budgets)
                    workload = tunefarm.matmul(rows, 48, 32) if kind == "cpu" else Recorded("made_up")
                    job = self._open[kind] = self.farm.submit(workload, target=kind, trials=trials)
                    self.budgets[job.id] = trials

    def await_progress(self):
        """Waits for a new result, so that the next fault meets a farm that is at work."""
        before = len(self.acknowledged)

        def has_progressed():
            for daemon in (self.tracker, *self.agents):
                assert daemon.process.poll() is None, f"it has exited by itself:\n{''.join(daemon.last_lines)}"
            self.keep_jobs_running()
            time.sleep(0.2)
            return len(self.acknowledged) > before

        self._until(has_progressed, 120)
        time.sleep(self.rng.random())

    def kill_tracker(self):
        self.tracker.kill_and_start()
        return True

    def kill_agent(self):
        self.rng.choice([agent for agent in self.agents if not agent.paused]).kill_and_start()
        return True

    def kill_child(self):
        return self._kill_one(self.agents[0].descendants())

    def kill_ray_worker(self):
        workers = []
        for process in self.tracker.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith(("ray::_call", "ray::IDLE")):
                    workers.append(process)
        return self._kill_one(workers)

    def pause_agent(self):
        awake = [agent for agent in self.agents if not agent.paused]
        if len(awake) < 2:
            return False
        (agent := self.rng.choice(awake)).process.suspend()
        agent.paused = True

        def resume():
            agent.process.resume()
            agent.paused = False

        self._timers.append(threading.Timer(SILENCE_S + 2, resume))
        self._timers[-1].start()
        return True

    def cut_connections(self):
        return self.proxy.cut()

    def restart_postgresql(self):
        if not self.tracker.has_ray:  # A tracker that is starting would exit, and say that it cannot open its store.
            return False
        self._postgres.stop()
        time.sleep(self.rng.random())
        self._postgres.start()
        return True

    def fill_store(self):
        """Limits the size of the tracker's files, until it says that it cannot write."""
        if not self.tracker.has_ray:  # A Ray that is starting would inherit the limit, and keep it.
            return False
        limits = self.tracker.process.rlimit(resource.RLIMIT_FSIZE)
        self.tracker.process.rlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            self.budgets[self.farm.submit(Recorded("made_up"), trials=1).id] = 1
        except tunefarm.UnreachableError as error:
            time.sleep(2 * self.rng.random())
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

        return self._until(all_ended, 240)

    def close(self):
        """Stops the farm, and returns its daemons' exit statuses."""
        for timer in self._timers:
            timer.join()
        self.farm.close()
        statuses = [daemon.stop() for daemon in (*self.agents, self.tracker)]
        self.proxy.close()
        return statuses

    def _until(self, condition, seconds):
        try:
            return until(condition, seconds)
        except AssertionError as error:
            error.add_note(f"The tracker's last lines:\n{''.join(self.tracker.last_lines)}")
            with contextlib.suppress(tunefarm.UnreachableError):
                error.add_note(f"{[job for job in self.farm.jobs() if job.state != 'done']}\n{self.farm.devices()}")
            raise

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


def run(folder, postgres, faults, seed):
    """Returns what was done and what went wrong. Each kind of fault comes once before any comes again."""
    lab, done, due, missed = Lab(folder, postgres, seed), Counter(), [], 0
    try:
        while done.total() < faults:
            lab.await_progress()
            due = due or lab.rng.sample(lab.kinds, len(lab.kinds))
            if (fault := due.pop(0))():
                done[fault.__name__.replace("_", " ")] += 1
                missed = 0
            else:
                due.append(fault)
                assert (missed := missed + 1) < 150, f"{fault.__name__} never works:\n{''.join(lab.tracker.last_lines)}"
        jobs = {job.job: job for job in lab.await_jobs()}
    finally:
        statuses = lab.close()
    with contextlib.suppress(AssertionError):
        until(lambda: not living(lab.processes), 20)
    trials = stored_trials(lab.url)
    measured = Counter((trial.problem, trial.schedule) for trial in trials if trial.outcome != "lost")
    wrong = {
        "acknowledged jobs lost": lab.budgets.keys() - jobs.keys(),
        "jobs that did not end as done": [job for job in jobs.values() if job.state != "done"],
        "jobs with more or fewer trials than asked": [
            job for job in jobs.values() if sum(job.outcomes.values()) != job.trials
        ],
        "acknowledged trials lost": lab.acknowledged.keys() - {(trial.job, trial.id) for trial in trials},
        "trials acknowledged twice": [trial for trial, count in lab.acknowledged.items() if count > 1],
        "schedules recorded twice": [schedule for schedule, count in measured.items() if count > 1],
        "sound candidates blamed": [trial.message for trial in trials if trial.outcome not in ("ok", "lost")],
        "processes left": living(lab.processes),
        "unclean exits": list(filter(None, statuses)),
        "tracebacks": lab.complaints,
    }
    totals = {"jobs": len(jobs), "trials": len(trials), "acknowledged to agents": len(lab.acknowledged)}
    return {**done, **totals, "given up as lost": sum(trial.outcome == "lost" for trial in trials)}, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="for each store")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=("sqlite", "postgresql"), nargs="+", default=("sqlite", "postgresql"))
    options, failed = parser.parse_args(), False
    for store in options.store:
        with contextlib.ExitStack() as stack:
            postgres = stack.enter_context(contextlib.closing(Postgres())) if store == "postgresql" else None
            done, wrong = run(
                Path(stack.enter_context(tempfile.TemporaryDirectory())), postgres, options.faults, options.seed
            )
        print(f"{store}: {', '.join(f'{name} {count}' for name, count in done.items())}")
        for name, found in wrong.items():
            print(f"  {name}: {len(found)}", *list(found)[:3], flush=True)
        failed |= any(wrong.values())
    sys.exit(failed)


if __name__ == "__main__":
    main()
