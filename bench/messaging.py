"""The contenders that pass the same message again and again."""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass

from bench.contenders import (BARE, TIME_LIMIT_S, TOOLS, VERBENA, RunFailed, Sample, compiled,
                              free_port, sample_from)

LARGE, PAGE, SMALL = 1 << 20, 4096, 8
checked: set[str] = set()  # The contenders whose data has been looked at.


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
    """Debian's perftest. Its metrics are such as "send_gb_s", "send_million_s" and "read_us"."""

    name: str
    tools: tuple[str, ...]  # Such as "send_bw".
    link: str | None = "auto"  # None takes the system's device.
    is_in_guest: bool = False
    size: int = LARGE  # For bandwidth. Latency is that of 8 bytes.
    count: int = 4000

    def run(self, size_mib: int) -> Sample:
        prefix = f"{shlex.quote(str(VERBENA))} run --link={self.link} -- " if self.link else ""
        host = "$RXE_ADDR" if self.is_in_guest else "127.0.0.1"
        script = ""
        for tool in self.tools:
            verb, measure = tool.split("_")
            size, count = (self.size, self.count) if measure == "bw" else (SMALL, 30_000)
            if self.link and self.name not in checked:
                depth = 1 if measure == "lat" else 8 if size == LARGE else 100
                script += (f"{prefix}{shlex.quote(str(compiled('checked.c', 'cc', '-libverbs')))} "
                           f"{verb} {size} {depth}\n")
            port = free_port()
            command = (f"{prefix}ib_{tool} -F -x 1 -p {port} {f'-s {size} ' * (verb != 'atomic')}"
                       f"-n {count // (50 if self.is_in_guest else 1)}")
            script += conversation(command, f"{command} {host}", port)
        wrapper = (str(TOOLS / "rxe-guest"), "--") if self.is_in_guest else ()
        lines = re.findall(rf"^ *(?:{self.size}|{SMALL}) .*", output_of(script, wrapper),
                           re.MULTILINE)
        checked.add(self.name)
        if len(lines) != len(self.tools):
            raise RunFailed("perftest printed no result")
        sample = {}
        for tool, line in zip(self.tools, lines):
            verb, measure = tool.split("_")
            if measure == "bw":
                sample[f"{verb}_gb_s"] = float(line.split()[3]) * 2**20 / 1e9  # The mean.
                sample[f"{verb}_million_s"] = float(line.split()[4])
            else:
                sample[f"{verb}_us"] = float(line.split()[4])  # The median.
        if 0 in sample.values():
            raise RunFailed("perftest printed a figure of zero; run this row again")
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
        output = output_of(conversation(command, client, port),
                           (str(TOOLS / "rxe-guest"), "-w", "--"))
        line = re.findall(rf"^ *{LARGE} .*", output, re.MULTILINE)[0]
        return {"write_gb_s": float(line.split()[3]) * 2**20 / 1e9}


@dataclass(frozen=True)
class Ucx:
    """UCX on its own transports."""

    name: str
    size: int
    count: int
    test: str = "tag_bw"  # Or "tag_lat".
    transports: str = "sm,self"

    def run(self, size_mib: int) -> Sample:
        port = free_port()
        command = f"env UCX_TLS={self.transports} UCX_NET_DEVICES=lo ucx_perftest -p {port}"
        client = f"{command} 127.0.0.1 -t {self.test} -s {self.size} -n {self.count} -w 100 -f"
        figures = output_of(conversation(command, client, port)).splitlines()[-1].split()
        return {"latency_us": float(figures[-7]), "gb_s": float(figures[-3]) * 2**20 / 1e9,
                "million_s": float(figures[-1]) / 1e6}


@dataclass(frozen=True)
class Mpi:
    """Two ranks of Open MPI, through UCX."""

    name: str
    is_on_device: bool

    def run(self, size_mib: int) -> Sample:
        prefix = [str(VERBENA), "run", "--"] if self.is_on_device else []
        transports = "rc_verbs,ud_verbs,self" if self.is_on_device else "sm,self"
        command = ["mpirun", *["--allow-run-as-root"] * (os.geteuid() == 0), "-n", "2",
                   "--oversubscribe", "--bind-to", "none", "--mca", "pml", "ucx", "--mca",
                   "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any", "--mca", "btl", "self",
                   "-x", f"UCX_TLS={transports}", str(compiled("mpi.c", "mpicc"))]
        return sample_from(output_of(shlex.join([*prefix, *command])), "")


@dataclass(frozen=True)
class Bare:
    name: str
    work: str  # As bare.cpp takes it.
    size: int

    def run(self, size_mib: int) -> Sample:
        result = subprocess.run([BARE, self.work, str(self.size)], capture_output=True, text=True,
                                timeout=TIME_LIMIT_S)
        return sample_from(result.stdout, result.stderr)
