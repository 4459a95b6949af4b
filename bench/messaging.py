"""The contenders that pass the same message again and again."""

import re
import shlex
import subprocess
from dataclasses import dataclass

from bench.contenders import (BARE, TIME_LIMIT_S, TOOLS, VERBENA, RunFailed, Sample, free_port,
                              sample_from)

LARGE, SMALL = 1 << 20, 8


def conversation(server: str, client: str, port: int) -> str:
    """Shell commands that run both, and print what the client does."""
    return f"""
        {server} >/dev/null &
        until grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do
            kill -0 $! && sleep 0.02
        done
        {client}
        wait $!
    """


def output_of(script: str, wrapper: tuple[str, ...] = ()) -> str:
    # timeout ends the whole group, and so a server that is left over.
    result = subprocess.run(["timeout", str(TIME_LIMIT_S), *wrapper, "sh", "-ec", script],
                            capture_output=True, text=True)
    if result.returncode != 0:
        raise RunFailed((result.stderr or result.stdout).strip() or "it timed out")
    return result.stdout


@dataclass(frozen=True)
class Perftest:
    """Debian's perftest. Its metrics are such as "send_gb_s" and "read_us"."""

    name: str
    tools: tuple[str, ...]  # Such as "send_bw".
    link: str | None = "auto"  # None takes the system's device.
    is_in_guest: bool = False

    def run(self, size_mib: int) -> Sample:
        prefix = f"{shlex.quote(str(VERBENA))} run --link={self.link} -- " if self.link else ""
        host = "$RXE_ADDR" if self.is_in_guest else "127.0.0.1"
        script = ""
        for tool in self.tools:
            size, count = (LARGE, 4000) if tool.endswith("bw") else (SMALL, 100_000)
            port = free_port()
            command = (f"{prefix}ib_{tool} -F -x 1 -p {port} -s {size} "
                       f"-n {count // (50 if self.is_in_guest else 1)}")
            script += conversation(command, f"{command} {host}", port)
        wrapper = (str(TOOLS / "rxe-guest"), "--") if self.is_in_guest else ()
        lines = re.findall(rf"^ *(?:{LARGE}|{SMALL}) .*", output_of(script, wrapper), re.MULTILINE)
        if len(lines) != len(self.tools):
            raise RunFailed("perftest printed no result")
        sample = {}
        for tool, line in zip(self.tools, lines):
            verb, measure = tool.split("_")
            if measure == "bw":
                sample[f"{verb}_gb_s"] = float(line.split()[3]) * 2**20 / 1e9  # The mean.
            else:
                sample[f"{verb}_us"] = float(line.split()[4])  # The median.
        return sample


@dataclass(frozen=True)
class PerftestToKernel:
    """WRITEs from the RoCE link to the kernel's Soft-RoCE, across a wire in an emulated guest."""

    name: str

    def run(self, size_mib: int) -> Sample:
        port = free_port()
        command = f"ib_write_bw -F -x 1 -p {port} -s {LARGE} -n 80"
        client = (f"ip netns exec peer {shlex.quote(str(VERBENA))} run --link=roce "
                  f"--address=$PEER_ADDR -- {command} $RXE_ADDR")
        output = output_of(conversation(command, client, port), (str(TOOLS / "rxe-guest"), "-w", "--"))
        line = re.findall(rf"^ *{LARGE} .*", output, re.MULTILINE)[0]
        return {"write_gb_s": float(line.split()[3]) * 2**20 / 1e9}


@dataclass(frozen=True)
class Ucx:
    """UCX over shared memory."""

    name: str
    test: str  # "tag_bw" or "tag_lat".

    def run(self, size_mib: int) -> Sample:
        size, count = (LARGE, 4000) if self.test == "tag_bw" else (SMALL, 1_000_000)
        port = free_port()
        command = f"env UCX_TLS=sm,self ucx_perftest -p {port}"
        client = f"{command} 127.0.0.1 -t {self.test} -s {size} -n {count} -w 100 -f"
        figures = output_of(conversation(command, client, port)).splitlines()[-1].split()
        return {"latency_us": float(figures[-7]), "gb_s": float(figures[-3]) * 2**20 / 1e9}


@dataclass(frozen=True)
class Bare:
    name: str
    work: str  # As bare.cpp takes it.
    size: int

    def run(self, size_mib: int) -> Sample:
        result = subprocess.run([BARE, self.work, str(self.size)], capture_output=True, text=True,
                                timeout=TIME_LIMIT_S)
        return sample_from(result.stdout, result.stderr)
