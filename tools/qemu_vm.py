"""Stock QEMUs that run a self-checking guest, for the tools and tests that migrate one."""

import argparse
import contextlib
import json
import os
import re
import shlex
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 1 << 20
Json = dict[str, Any]
TOOLS = Path(__file__).resolve().parent


class Vm:
    """The QMP and serial connections to one QEMU."""

    def __init__(self, process: subprocess.Popen[bytes], stem: Path, deadline: float) -> None:
        self.process, self.stem, self.deadline = process, stem, deadline
        self.event_ms: dict[str, float] = {}
        self.monitor = self.connect("qmp")
        self.replies = self.monitor.makefile("rb")
        self.qmp("qmp_capabilities")
        self.serial = self.connect("serial")

    def time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        return left

    def connect(self, name: str) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        while sock.connect_ex(f"{self.stem}.{name}"):
            if self.process.poll() is not None:
                raise RuntimeError(f"QEMU exited with status {self.process.returncode}")
            time.sleep(min(0.02, self.time_left()))
        return sock

    def qmp(self, command: str, arguments: Json | None = None) -> Any:
        self.monitor.settimeout(self.time_left())
        request = {"execute": command, "arguments": arguments or {}}
        self.monitor.sendall(json.dumps(request).encode())
        for reply in map(json.loads, self.replies):
            if "error" in reply:
                raise RuntimeError(f"{command}: {reply['error']['desc']}")
            if "return" in reply:
                return reply["return"]
            if stamp := reply.get("timestamp"):
                self.event_ms[reply["event"]] = stamp["seconds"] * 1e3 + stamp["microseconds"] / 1e3
        raise RuntimeError(f"{command}: QEMU closed the connection")

    def configure(self, capabilities: Iterable[str], parameters: Json | None = None) -> None:
        """Also lifts the cap on bandwidth, unless the parameters have one."""
        wanted = [{"capability": name, "state": True} for name in capabilities]
        self.qmp("migrate-set-capabilities", {"capabilities": wanted})
        self.qmp("migrate-set-parameters", {"max-bandwidth": 1 << 40} | (parameters or {}))

    def boot(self) -> None:
        self.qmp("cont")
        if self.guest_says() != b"R":
            raise RuntimeError("the guest did not start")

    def is_intact(self) -> bool:
        """Has the running guest check all its memory."""
        self.serial.sendall(b"V")
        return self.guest_says() == b"K" and self.qmp("query-status")["running"]

    def guest_says(self) -> bytes:
        self.serial.settimeout(self.time_left())
        return self.serial.recv(1)

    def wait_for_migration(self, max_passes: int = 30) -> Json:
        while True:
            info: Json = self.qmp("query-migrate")
            if info.get("status") in ("completed", "failed", "cancelled", "postcopy-paused"):
                return info
            # 11.1 races through passes until it has first measured the bandwidth.
            passes = info.get("ram", {}).get("dirty-sync-count", 0)
            if passes > max_passes and info.get("total-time", 0) > 1000:
                return info | {"status": "not-converged"}
            time.sleep(0.05)

    @property
    def pid(self) -> int:
        """QEMU's own, which may not be its wrapper's."""
        credentials = self.monitor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("3i", credentials)[0])

    def cpu_seconds(self) -> float:
        return time.clock_gettime(~self.pid << 3 | 2)  # As clock_getcpuclockid would give.

    def mib_of(self, file: str, field: str) -> float:
        text = Path(f"/proc/{self.pid}/{file}").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", text)[0]) / 1024

    def overwrite_word(self, address: int) -> None:
        with self.connect("qtest") as qtest:
            qtest.settimeout(self.time_left())
            qtest.sendall(f"writel {address:#x} 0\n".encode())
            qtest.recv(64)


@dataclass
class Machine:
    """What the QEMUs of one migration have in common."""

    command: list[str]  # QEMU, with any wrapper and further arguments.
    work: Path
    size_kib: int
    kernel: Path
    deadline: float

    @contextlib.contextmanager
    def launch(self, name: str, *extra: str) -> Iterator[Vm]:
        """Starts one, paused."""
        stem = self.work / name
        command = [
            *self.command, "-accel", "tcg", "-nodefaults", "-display", "none", "-no-reboot", "-S",
            "-m", f"{self.size_kib}K", "-kernel", str(self.kernel),
            "-qmp", f"unix:{stem}.qmp,server=on,wait=off",
            "-serial", f"unix:{stem}.serial,server=on,wait=off", *extra,
        ]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr,
                              start_new_session=True) as process:
            try:
                yield Vm(process, stem, self.deadline)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the wrapper's children too


def assemble_guest(work: Path, hot_mib: int) -> Path:
    subprocess.run(["nasm", f"-DHOT={hot_mib * MIB // 4096}", "-o", work / "guest",
                    TOOLS / "self-checking-guest.asm"], check=True)
    return work / "guest"


def add_machine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--qemu", default="qemu-system-x86_64", metavar="PATH", help="QEMU binary")
    add("--qemu-args", default="", metavar="ARGS", help="extra arguments for both QEMUs")
    add("--wrap", default="", metavar="CMD", help="prefix for both QEMU command lines")
    add("--size", type=int, default=2048, metavar="MIB", help="guest RAM, 8 to 3072")
    add("--pin-all", action="store_true", help="register all RAM at the start")
    add("--workload", choices=["idle", "dirty"], default="idle", help="what the guest does")
    add("--working-set", type=int, default=256, metavar="MIB", help="RAM that 'dirty' rewrites")
    add("--downtime-limit", type=int, default=30, metavar="MS", help="QEMU's downtime-limit")
    add("--timeout", type=float, default=60, metavar="S", help="limit on the whole run")
    add("--pad", action="store_true", help="add 8 KiB of RAM: else QEMU 7.2's TCG loses writes")
    add("--recycle", action="store_true", help="touch and free RAM just before migrating")


def machine_from(args: argparse.Namespace, work: Path) -> Machine:
    if not 8 <= args.size <= 3072:
        raise RuntimeError("--size must be between 8 and 3072")
    if args.workload == "dirty" and not 1 <= args.working_set <= args.size - 4:
        raise RuntimeError("--working-set must be between 1 and --size minus 4")
    guest = assemble_guest(work, args.working_set if args.workload == "dirty" else 0)
    return Machine([*shlex.split(args.wrap), args.qemu, *shlex.split(args.qemu_args)], work,
                   args.size * 1024 + 8 * args.pad, guest, time.monotonic() + args.timeout)


def report(run: Callable[[Path], Json]) -> int:
    """Calls `run` with a scratch folder, prints its result, and returns the exit status."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory() as work:
            result = run(Path(work))
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        result = {"status": "error", "error": str(error), "verified": False}
    print(json.dumps(result))
    return 0 if result["verified"] else 1
