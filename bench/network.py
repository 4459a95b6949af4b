"""The contenders that cross a link with delay, or with little bandwidth."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.contenders import (BARE, ROOT, TIME_LIMIT_S, TOOLS, VERBENA, RunFailed, Sample,
                              sample_from)

FAR_MIB = 256  # At 50 ms, plain TCP needs five seconds for that.
GUEST_MIB = 512
PORT = 4444
AS_ROOT = [] if os.geteuid() == 0 else ["unshare", "--map-root-user"]
SLOW_LOOPBACK = "ip link set lo up; tc qdisc add dev lo root tbf rate 1gbit burst 256k latency 20ms"
PRELUDE = f"""
    verbena={shlex.quote(str(VERBENA))} mover={shlex.quote(str(BARE.with_name("mover")))}
    stream() {{ {shlex.join([sys.executable, str(ROOT / "bench" / "stream.py")])} "$@"; }}
    await() {{ until grep -qs Listening "$1"; do sleep 0.02; done; }}
    recycle() {{ {shlex.quote(str(TOOLS / "recycle-memory"))} "$1"; }}
"""


@dataclass(frozen=True)
class Network:
    round_trip_ms: int = 0  # Without one, it is loopback.
    is_slow: bool = False  # 1 Gbit/s.
    link: str = "tcp"

    @property
    def address(self) -> str:
        return f"{'10.9.0.2' if self.round_trip_ms else '127.0.0.1'}:{PORT}"

    def run(self, near: str, far: str = ":") -> str:
        """Runs the two scripts in a new folder, and returns what they print."""
        near, far = PRELUDE + near, PRELUDE + far
        if self.round_trip_ms:
            command = [str(BARE.with_name("delay-line")), str(self.round_trip_ms), near, far]
        else:
            shaping = SLOW_LOOPBACK if self.is_slow else "ip link set lo up"
            command = ["unshare", "--net", "sh", "-ec", f"{shaping}; ({far}) & ({near}); wait $!"]
        # The end of a PID namespace ends whatever is left over.
        contained = ["unshare", "--pid", "--kill-child", "--mount-proc"]
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            result = subprocess.run(["timeout", str(TIME_LIMIT_S), *AS_ROOT, *contained, *command],
                                    cwd=folder, capture_output=True, text=True,
                                    env=os.environ | {"VERBENA_LINK": self.link})
            if result.returncode != 0:
                logs = "".join(path.read_text() for path in Path(folder).glob("*.log"))
                raise RunFailed((result.stderr + logs + result.stdout).strip() or "it timed out")
        return result.stdout


def sample_in(output: str) -> Sample:
    return sample_from(re.findall(r"^\{.*", output, re.MULTILINE)[0], output)


def guest_memory() -> Path:
    """That of a Linux guest which has booted, and has filled its page cache with programs."""
    path = ROOT / "build" / "guest.mem"
    if not path.exists():
        fill = "cat /usr/bin/* /usr/lib/*/*.so* 2>/dev/null | head -c 200M >/tmp/files"
        draft = path.with_suffix(".draft")
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([TOOLS / "rxe-guest", "-m", str(GUEST_MIB), "-d", draft, "--", "sh",
                            "-c",
                            fill], cwd=folder, check=True)
        draft.rename(path)
    return path


@dataclass(frozen=True)
class Mover:
    name: str
    network: Network
    words: str  # As mover.cpp takes them.
    size_mib: int | None = FAR_MIB  # None takes a guest's memory, and 0 the usual size.

    def run(self, size_mib: int) -> Sample:
        size = GUEST_MIB if self.size_mib is None else self.size_mib or size_mib
        data = shlex.quote(str(guest_memory())) if self.size_mib is None else size
        arguments = f"{self.network.address} {data} {self.words}"
        # The source fills its memory first, and the destination then gets what was just freed.
        output = self.network.run(f'await far.log; recycle {3 * size}; "$mover" send {arguments}',
                                  f'"$mover" receive {arguments} 2>far.log')
        pauses = re.findall(r"^pause (.*)", output, re.MULTILINE)
        return sample_in(output) | {"downtime_ms": float(pause) for pause in pauses}


@dataclass(frozen=True)
class PlainTcp:
    name: str
    network: Network

    def run(self, size_mib: int) -> Sample:
        arguments = f"{self.network.address} {FAR_MIB}"
        return sample_in(self.network.run(f"await far.log; stream send {arguments}",
                                          f"stream receive {arguments} 2>far.log"))


@dataclass(frozen=True)
class Tunnelled:
    """The same stream, through a tunnel with a key."""

    name: str
    network: Network

    def run(self, size_mib: int) -> Sample:
        tunnel, far_end = '"$verbena" tunnel --key-file=key', f"rdma:{self.network.address}"
        return sample_in(self.network.run(
            f"""await far.log; {tunnel} unix:out {far_end} 2>near.log &
                await near.log; await stream.log; stream send out {FAR_MIB}""",
            f""""$verbena" keygen key 2>key.log; {tunnel} {far_end} unix:in 2>far.log &
                stream receive in {FAR_MIB} 2>stream.log"""))


@dataclass(frozen=True)
class File:
    """From memory to memory, with a key."""

    name: str
    network: Network

    def run(self, size_mib: int) -> Sample:
        arguments = f"{self.network.address} --key-file=key"
        output = self.network.run(
            f"""head -c {FAR_MIB}M /dev/urandom >in; await far.log; recycle {2 * FAR_MIB}
                "$verbena" send in {arguments} --json; cmp in out""",
            f'"$verbena" keygen key 2>key.log; "$verbena" receive {arguments} -o out 2>far.log')
        return {"total_ms": json.loads(output)["phases_ms"]["precopy"]}


@dataclass(frozen=True)
class SlowQemu:
    """QEMU 10 moves a Linux guest's memory by multifd at 1 Gbit/s, compressed and encrypted."""

    name: str
    has_tunnel: bool  # If not, QEMU does both itself.

    def run(self, size_mib: int) -> Sample:
        network = Network(is_slow=True)
        migrate = shlex.join([str(TOOLS / "qemu-migrate"), f"--qemu={TOOLS / 'qemu10'}",
                              "--recycle",
                              f"--size={GUEST_MIB}", f"--image={guest_memory()}", "--mode=multifd"])
        if not self.has_tunnel:
            return sample_in(network.run(f"{migrate} --uri=tcp:{network.address} --tls --zstd"))
        tunnel, far_end = '"$verbena" tunnel --key-file=key --compress', f"rdma:{network.address}"
        return sample_in(network.run(f"""
            "$verbena" keygen key 2>key.log; {tunnel} {far_end} unix:in 2>far.log &
            await far.log; {tunnel} unix:out {far_end} 2>near.log &
            await near.log; {migrate} --uri=unix:$PWD/out --incoming=unix:$PWD/in"""))
