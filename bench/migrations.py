"""The contenders that move memory once, from one process to another."""

import contextlib
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bench.contenders import (BARE, TIME_LIMIT_S, TOOLS, VERBENA, Contender, Sample, free_port,
                              sample_from)


@contextlib.contextmanager
def held(command: list[str], size_mib: int) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Lets a program fill its memory, recycles as much again, and gives its last line."""
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                          stderr=subprocess.PIPE) as program:
        watchdog = threading.Timer(TIME_LIMIT_S, program.kill)
        watchdog.start()
        try:
            prompt = await_line(program, "press Enter")
            subprocess.run([TOOLS / "recycle-memory", str(size_mib)], check=True)
            yield program, prompt
        finally:
            watchdog.cancel()
            program.kill()


def await_line(program: subprocess.Popen[str], words: str) -> str:
    assert program.stderr and program.stdout
    before = ""
    for line in program.stderr:
        if words in line:
            return line
        before += line
    sample_from(program.stdout.read(), before)  # It says why.
    return ""


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid would give.


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@dataclass(frozen=True)
class Demo:
    name: str
    options: tuple[str, ...]
    denied_calls: str = ""
    has_key: bool = False

    def run(self, size_mib: int) -> Sample:
        wrapper = [str(TOOLS / "deny"), self.denied_calls] if self.denied_calls else []
        command = [*wrapper, str(VERBENA), "demo", f"--size={size_mib}M", "--wait", "--json"]
        with tempfile.TemporaryDirectory() as folder:
            if self.has_key:
                subprocess.run([VERBENA, "keygen", f"{folder}/key"], capture_output=True)
                command.append(f"--key-file={folder}/key")
            with held([*command, *self.options], size_mib) as (demo, prompt):
                assert demo.stdin
                ends = [demo.pid, int(re.findall(r"process (\d+)", prompt)[0])]
                idle = sum(map(cpu_seconds, ends))
                print(file=demo.stdin, flush=True)
                await_line(demo, "  moved ")
                cost = {"cpu_s_per_gib": (sum(map(cpu_seconds, ends)) - idle) * 1024 / size_mib,
                        "extra_mib": sum(map(peak_mib, ends)) - 2 * size_mib}
                return sample_from(*demo.communicate()) | cost


@dataclass(frozen=True)
class BareMove:
    name: str
    work: str  # As bare.cpp takes it.

    def run(self, size_mib: int) -> Sample:
        with held([str(BARE), self.work, str(size_mib)], size_mib) as (bare, _):
            return sample_from(*bare.communicate("\n"))


@dataclass(frozen=True)
class DirtyPages:
    """One round of dirty pages, with nothing else running."""

    name: str
    stride: int  # One page in this many is dirty.

    def run(self, size_mib: int) -> Sample:
        result = subprocess.run([BARE.with_name("dirty-pages"), str(size_mib), str(self.stride)],
                                capture_output=True, text=True, timeout=TIME_LIMIT_S)
        return sample_from(result.stdout, result.stderr)


@dataclass(frozen=True)
class Qemu:
    """QEMU 10, migrating a guest that checks its own memory."""

    name: str
    transport: str  # "unix", "tcp" or "rdma".
    options: tuple[str, ...]
    tool: str = "qemu-migrate"

    def run(self, size_mib: int) -> Sample:
        with tempfile.TemporaryDirectory() as folder:
            place = f"{folder}/socket" if self.transport == "unix" else f"127.0.0.1:{free_port()}"
            result = subprocess.run(
                [TOOLS / self.tool, f"--qemu={TOOLS / 'qemu10'}", f"--size={size_mib}",
                 f"--uri={self.transport}:{place}", f"--timeout={TIME_LIMIT_S}", "--recycle",
                 *self.options], capture_output=True, text=True)
        return sample_from(result.stdout, result.stderr)


@dataclass(frozen=True)
class Relayed:
    """QEMU 10 again, through a relay on each side of a TCP connection."""

    name: str
    relay: Literal["verbena", "socat"]
    options: tuple[str, ...]

    def commands(self, folder: str) -> list[list[str]]:
        place = f"127.0.0.1:{free_port()}"
        if self.relay == "socat":
            socat = ["socat", "-d", "-d", "-b", "262144"]
            return [[*socat, f"TCP-LISTEN:{place.split(':')[1]},bind=127.0.0.1,fork,reuseaddr",
                     f"UNIX-CONNECT:{folder}/in"],
                    [*socat, f"UNIX-LISTEN:{folder}/out,fork", f"TCP:{place}"]]
        subprocess.run([VERBENA, "keygen", f"{folder}/key"], capture_output=True)
        tunnel = [str(VERBENA), "tunnel", "--link=tcp", f"--key-file={folder}/key"]
        return [[*tunnel, f"rdma:{place}", f"unix:{folder}/in"],
                [*tunnel, f"unix:{folder}/out", f"rdma:{place}"]]

    def run(self, size_mib: int) -> Sample:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as relays:
            for command in self.commands(folder):
                relay = relays.enter_context(subprocess.Popen(
                    command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
                relays.callback(relay.kill)
                await_line(relay, "istening on")
            sockets = (f"--uri=unix:{folder}/out", f"--incoming=unix:{folder}/in")
            sample = Qemu(self.name, "unix", (*self.options, *sockets)).run(size_mib)
        return sample


@dataclass(frozen=True)
class Scaled:
    """Another contender, at a multiple of the size."""

    name: str
    contender: Contender
    factor: float

    def run(self, size_mib: int) -> Sample:
        return self.contender.run(round(size_mib * self.factor))


@dataclass(frozen=True)
class Growth:
    """Another contender's time for 8 GiB over that for 800 MiB, at the usual size."""

    name: str
    contender: Contender

    def run(self, size_mib: int) -> Sample:
        small = self.contender.run(size_mib * 800 // 2048)["total_ms"]
        large = self.contender.run(size_mib * 4)["total_ms"]
        return {"small_ms": small, "large_ms": large, "growth": large / small}
