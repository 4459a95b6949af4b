"""The programs that are timed. Each run is verified, or it counts for nothing."""

import json
import socket
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / "tools"
VERBENA = ROOT / "build" / "bin" / "verbena"
TIME_LIMIT_S = 300
METRICS = ("total_ms", "downtime_ms", "started_ms")

Sample = dict[str, float]  # A value for each metric, such as "total_ms".


class RunFailed(Exception):
    pass


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, size_mib: int) -> Sample: ...


def sample_from(output: str, messages: str) -> Sample:
    """Reads the JSON that `verbena demo` and qemu-migrate have in common."""
    try:
        result = json.loads(output)
    except ValueError:
        raise RunFailed(messages.strip() or "it ended without a result") from None
    if not result["verified"]:
        raise RunFailed(result["error"] or "the memory arrived damaged")
    return {metric: result[metric] for metric in METRICS if metric in result}


@dataclass(frozen=True)
class Demo:
    """`verbena demo`, held after it has filled its memory so that the rest can be recycled."""

    name: str
    options: tuple[str, ...]
    denied_calls: str = ""

    def run(self, size_mib: int) -> Sample:
        wrapper = [str(TOOLS / "deny"), self.denied_calls] if self.denied_calls else []
        command = [*wrapper, str(VERBENA), "demo", f"--size={size_mib}M", "--wait", "--json"]
        with subprocess.Popen([*command, *self.options], text=True, stdin=subprocess.PIPE,
                              stdout=subprocess.PIPE, stderr=subprocess.PIPE) as demo:
            assert demo.stderr
            watchdog = threading.Timer(TIME_LIMIT_S, demo.kill)
            watchdog.start()
            try:
                if any("press Enter" in line for line in demo.stderr):
                    subprocess.run([TOOLS / "recycle-memory", str(size_mib)], check=True)
                return sample_from(*demo.communicate("\n"))
            finally:
                watchdog.cancel()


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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
