"""Child processes whose every wait has a deadline."""

import atexit
import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PATIENCE_S = 60


def wait_until(condition, what, patience=PATIENCE_S):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.005)
    return value


def free_port():
    """One that stays free: the kernel hands out only higher ones, and other tests see the claim."""
    for port in random.Random().sample(range(20_000, 30_000), 100):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0verbena-tests/{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            atexit.register(claim.close)
            return port
    raise AssertionError("no port is free")


def output_of(*command):
    return subprocess.check_output(command, text=True)


def exports_of(library):
    return set(re.findall(r" [^A] (\S+)", output_of("nm", "-D", "--defined-only", library)))


def read_whole(file):
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


class Process:
    def __init__(self, command, **options):
        self.command = [str(word) for word in command]
        self._out, self._err = tempfile.TemporaryFile("a+b"), tempfile.TemporaryFile("a+b")
        streams = {"stdin": subprocess.PIPE, "stdout": self._out, "stderr": self._err}
        self.popen = subprocess.Popen(self.command, start_new_session=True, **streams | options)
        self.pid = self.popen.pid

    def __repr__(self):
        return f"{' '.join(self.command)}\n{self.stdout[-4000:]}{self.stderr[-4000:]}"

    @property
    def stdout(self):
        return read_whole(self._out)

    @property
    def stderr(self):
        return read_whole(self._err)

    @property
    def json(self):
        return json.loads(self.stdout)

    def is_running(self):
        return self.popen.poll() is None

    def signal(self, number):
        self.popen.send_signal(number)

    def press_enter(self):
        self.popen.stdin.write(b"\n")
        self.popen.stdin.flush()

    def open_files(self):
        """Maps each entry of /proc/PID/fd to what it names."""
        files = {}
        for entry in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                files[entry] = os.readlink(entry)
        return files

    def wait_until(self, condition, what):
        """As the function of that name, but gives up as soon as the process has ended."""
        def holds():
            was_running = self.is_running()
            value = condition()
            assert value or was_running, f"ended before {what}"
            return value
        try:
            return wait_until(holds, what)
        except AssertionError as failure:
            failure.add_note(repr(self))
            raise

    def says(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.stderr), f"saying {pattern!r}")

    def listens(self, port):
        """Waits for a listener of TCP or the RoCE link, or a bound UDP socket, in its network."""
        def is_listening():
            net = Path(f"/proc/{self.pid}/net")
            pattern = f":{port:04X} 0+:0000 0[A7]|/roce/1/listener/.*:{port}\n"
            return any(re.search(pattern, each.read_text(errors="replace"))
                       for each in [*net.glob("[tu][cd]p*"), net / "unix"])
        self.wait_until(is_listening, f"listening on port {port}")

    def exits(self, status=0, patience=PATIENCE_S):
        try:
            self.popen.wait(patience)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {patience} s: {self}") from None
        # A sanitizer's exit status is that of an ordinary failure.
        assert not re.search(r"ERROR: \w+Sanitizer|runtime error:", self.stderr), self
        assert self.popen.returncode == status, f"exit status {self.popen.returncode}: {self}"
        return self

    def fails(self, pattern, status=1):
        """Asserts that it ends with exactly one line of error, which matches `pattern`."""
        errors = re.findall(r"^verbena: (.*)", self.exits(status).stderr, re.MULTILINE)
        assert len(errors) == 1 and re.search(pattern, errors[0]), self
        return self

    def close(self):
        if self.is_running():
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()
        if self.popen.stdin:
            with contextlib.suppress(BrokenPipeError):
                self.popen.stdin.close()
        self._out.close()
        self._err.close()
