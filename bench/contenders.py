"""What all programs that are timed have in common."""

import functools
import json
import socket
import subprocess
from pathlib import Path
from typing import Protocol

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / "tools"
VERBENA = ROOT / "build" / "bin" / "verbena"
BARE = ROOT / "build" / "bench" / "bare"
TIME_LIMIT_S = 300
METRICS = ("total_ms", "downtime_ms", "started_ms", "cpu_s_per_gib", "extra_mib", "gb_s",
           "latency_us", "allreduce_us", "page_ns", "fault_ms")

Sample = dict[str, float]  # A value for each metric, such as "total_ms".


class RunFailed(Exception):
    pass


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, size_mib: int) -> Sample: ...


def sample_from(output: str, messages: str) -> Sample:
    """Reads the JSON that our programs print. A run that is not verified counts for nothing."""
    try:
        result = json.loads(output)
    except ValueError:
        raise RunFailed(messages.strip() or "it ended without a result") from None
    if not result["verified"]:
        raise RunFailed(result.get("error") or "the memory arrived damaged")
    sample = {metric: result[metric] for metric in METRICS if result.get(metric) is not None}
    if faults := result.get("fault_us"):
        sample |= {"fault_p50_us": faults["p50"], "fault_p99_us": faults["p99"]}
    return sample


@functools.cache
def compiled(source: str, compiler: str, *libraries: str) -> Path:
    """A C program of this folder, built as its users would build it."""
    program = BARE.with_name(source).with_suffix("")
    subprocess.run([compiler, "-O2", ROOT / "bench" / source, "-o", program, *libraries],
                   check=True)
    return program


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
