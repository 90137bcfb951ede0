"""Trackers and agents as processes that can be killed and started again, and whose logs are followed."""

import contextlib
import json
import os
import signal
import struct
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

import psutil

from tests.support.commands import free_port
from tests.support.programs import until
from tests.support.proxy import Proxy

TOKEN = "a-token-for-the-fault-benchmark"
CHECK_EVERY_S = 10


class Daemon:
    """A command that is started again whenever it has been killed. Its log is kept, as JSON."""

    def __init__(self, lab, name, *words):
        self._lab, self._clock = lab, lab.folder / f"{name}.clock"
        self._environment = {**os.environ, "TUNEFARM_HOME": str(lab.folder / name), "TUNEFARM_TOKEN": TOKEN}
        words = "-m", "benchmarks.stepped_clock", self._clock, *words, "--log-format", "json", "--verbose"
        self._command = [sys.executable, *map(str, words)]
        self._readers, self.paused, self.last_lines, self._with_ray = [], False, deque(maxlen=40), None
        self._role, self._heard, self.recorded = (None, ""), None, 0
        self.recovered = False
        """An agent is broken again only once it has had a result stored. Work that fails thrice is rightly given up."""
        self._clock.write_bytes(bytes(8))
        self.start()

    @property
    def role(self):
        """This is "serving" or "standing by", as a tracker's log last said, or else empty."""
        return self._role[1] if self._role[0] is self.process.stderr else ""

    @property
    def has_ray(self):
        return self._with_ray is self.process.stderr

    def start(self):
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        self.process = psutil.Popen(self._command, env=self._environment, cwd=Path(__file__).parents[1], **pipes)
        self._readers.append(threading.Thread(target=self._read, args=[self.process.stderr]))
        self._readers[-1].start()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._lab.processes.update(found := self.process.children(recursive=True))
            return found
        return []

    def set_clock(self, offset_s):
        with self._clock.open("r+b") as file:
            file.write(struct.pack("q", offset_s))

    def kill(self):
        self.descendants()
        self.process.kill()
        self.process.wait()

    def stop(self):
        with contextlib.suppress(AssertionError):  # One that has only just started has no handler for the signal.
            until(lambda: self._heard is self.process.stderr or self.process.poll() is not None)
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
                self._heard = stream
                if b"Ray has started" in line:
                    self._with_ray = stream
                for words, role in ((b"listening on", "serving"), (b"standing by on", "standing by")):
                    if words in line:
                        self._role = stream, role
                if b"the tracker has recorded" in line and stream is self.process.stderr and not self.paused:
                    self.recovered = True
                self.recorded += b'"message": "recorded"' in line
                try:
                    self._lab.hear(json.loads(line))
                except ValueError:
                    raw.append(line.decode(errors="replace"))
        if "\nTraceback" in (text := "\n" + "".join(raw)):
            self._lab.complaints.append(text[text.index("\nTraceback") :][:4000])


class Tracker(Daemon):
    """Callers reach it through a proxy, and it reaches PostgreSQL through another."""

    def __init__(self, lab, name, postgres):
        self.front, self.proxies, store = Proxy(port := free_port()), [], ("--db", lab.url)
        if postgres:
            self.proxies.append(back := Proxy(postgres.port))
            store = "--db", lab.url.replace(f"127.0.0.1:{postgres.port}", back.address), "--standby"
        self.proxies.append(self.front)
        super().__init__(lab, name, "tracker", "--listen", f"127.0.0.1:{port}", "--check-every", CHECK_EVERY_S, *store)
