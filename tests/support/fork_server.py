"""Runs each command in a fork of one process, since importing takes most of a short command's time.

Run as a program, this is that process. It opens no channel and starts no thread, so it is safe to fork.
"""

import contextlib
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "GRPC_", "OPENBLAS_")
_MAX_REQUEST_BYTES = 1 << 17


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


class ForkServer:
    def __init__(self):
        self._environment, self._server, self._busy = dict(os.environ), None, threading.Lock()

    def run(self, words, env=None, cwd=".", input="", **other_options):
        """Returns what `subprocess.run` does, or None if the command needs a process that starts afresh."""
        env = {name: os.fspath(value) for name, value in (os.environ if env is None else env).items()}
        request = json.dumps([words, env, os.path.realpath(cwd)]).encode()
        if other_options or len(request) > _MAX_REQUEST_BYTES:
            return None
        if _read_at_start(env) != _read_at_start(self._environment) or not self._busy.acquire(blocking=False):
            return None
        try:
            return subprocess.CompletedProcess(words, *self._fork(request, input))
        finally:
            self._busy.release()

    def close(self):
        if self._server:
            self._requests.close()
            self._server.communicate()

    def _start(self):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Its streams are pipes, as a command's are, since Python sets them up by their kind.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with theirs:
            command = [sys.executable, "-P", __file__, str(theirs.fileno())]
            self._server = subprocess.Popen(command, env=self._environment, pass_fds=[theirs.fileno()], **pipes)
        assert self._requests.recv(16), self._server.communicate()[1].decode()

    def _fork(self, request, text):
        if not self._server:
            self._start()
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        socket.send_fds(self._requests, [request], [stdin, stdout, stderr])
        for theirs in (stdin, stdout, stderr):
            os.close(theirs)
        pid = int(self._requests.recv(16))
        with ThreadPoolExecutor(3) as threads:
            threads.submit(_write, to_stdin, text)
            outputs = threads.map(_read, (from_stdout, from_stderr))
            try:
                status = int(self._requests.recv(16))
            except BaseException:  # The test is out of time, or was interrupted.
                os.kill(pid, signal.SIGKILL)
                self._requests.recv(16)
                raise
            return status, *outputs


def _write(descriptor, text):
    with os.fdopen(descriptor, "w") as pipe:
        pipe.write(text)


def _read(descriptor):
    with os.fdopen(descriptor) as pipe:
        return pipe.read()


def _serve(requests):
    given = dict(os.environ)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # A command sets this before it imports numpy.
    import typer

    import tunefarm.client.farm  # noqa: F401
    from tunefarm.cli.main import app

    with contextlib.suppress(typer.TyperException):  # Typer imports pydantic as it first parses.
        app(["no-such-command"], standalone_mode=False)
    added = dict(os.environ.items() - given.items())
    gc.freeze()
    requests.send(b"ready")
    while True:
        request, streams, *_ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 3)
        if not request:
            return
        if not (pid := os.fork()):
            requests.close()
            _become_command(*json.loads(request), added, streams)
            return
        for stream in streams:
            os.close(stream)
        requests.send(b"%d" % pid)
        requests.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _become_command(words, environment, folder, added, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(added | environment)
    os.chdir(folder)
    sys.argv[1:] = words
    runpy.run_module("tunefarm", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
