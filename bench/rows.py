"""What is compared with what. A new comparison is one more entry in ROWS."""

import shlex
from dataclasses import dataclass

from bench.contenders import VERBENA, Contender
from bench.migrations import BareMove, Demo, Growth, Qemu, Scaled


@dataclass(frozen=True)
class Row:
    work: str
    ours: Contender
    peers: tuple[Contender, ...]  # We are held against the best of these.
    goal: float | None = None  # The least ratio that the project promises.
    metric: str = "total_ms"  # Lower is better.


IDLE = ("--dirty-set=0",)
BUSY = ("--mode=postcopy", "--dirty-set=256M", "--dirty-rate=1T")
BUSY_GUEST = ("--mode=postcopy", "--workload=dirty", "--working-set=256")
POSTCOPY = Demo("Verbena, postcopy", BUSY)
QEMU_POSTCOPY = (Qemu("QEMU 10 postcopy, unix", "unix", BUSY_GUEST),
                 Qemu("QEMU 10 postcopy, TCP", "tcp", BUSY_GUEST))
MULTIFD_UNIX = Qemu("QEMU 10 multifd, unix", "unix", ("--mode=multifd",))
MULTIFD_TCP = Qemu("QEMU 10 multifd, TCP", "tcp", ("--mode=multifd",))
ON_DEVICE = f"--wrap={shlex.quote(str(VERBENA))} run --"
STOCK_RDMA = (Qemu("QEMU 10 rdma:", "rdma", (ON_DEVICE,)),
              Qemu("QEMU 10 rdma:, pin-all", "rdma", (ON_DEVICE, "--pin-all")))
RESTORE = (ON_DEVICE, f"--verbena={shlex.quote(str(VERBENA))}")

ROWS = {
    "precopy": Row(
        "non-zero idle memory, one host",
        Demo("Verbena", IDLE),
        (MULTIFD_UNIX, MULTIFD_TCP),
        goal=2,
    ),
    "precopy-tcp": Row(
        "the same over TCP",
        Demo("Verbena, --link tcp", (*IDLE, "--link=tcp")),
        (MULTIFD_TCP,),
    ),
    "precopy-no-direct-copy": Row(
        "the same on one host, with process_vm_readv and process_vm_writev forbidden",
        Demo("Verbena, no direct copy", IDLE, denied_calls="process_vm_readv,process_vm_writev"),
        (MULTIFD_UNIX, MULTIFD_TCP),
    ),
    "postcopy": Row("postcopy, with 256 MiB rewritten flat out", POSTCOPY, QEMU_POSTCOPY, goal=3),
    "postcopy-pause": Row("its pause", POSTCOPY, QEMU_POSTCOPY, goal=1, metric="downtime_ms"),
    "encrypted": Row(
        "precopy with a key, against TLS",
        Demo("Verbena, encrypted", IDLE, has_key=True),
        (Qemu("QEMU 10 multifd, TLS, unix", "unix", ("--mode=multifd", "--tls")),
         Qemu("QEMU 10 multifd, TLS, TCP", "tcp", ("--mode=multifd", "--tls"))),
        goal=1.5,
    ),
    "growth": Row(
        "the time for 8 GiB over that for 800 MiB",
        Growth("Verbena, growth", Demo("Verbena", IDLE)),
        (Growth("bare copy, growth", BareMove("bare copy", "copy")),),
        goal=1,
        metric="growth",
    ),
    "sparse": Row(
        "1 GiB in use in a mapping of 1 TiB, against that 1 GiB alone",
        Scaled("Verbena, 1 GiB of 1 TiB", Demo("Verbena", (*IDLE, "--mapping=1T")), 0.5),
        (Scaled("Verbena, 1 GiB", Demo("Verbena", IDLE), 0.5),),
        goal=0.5,
    ),
    "restore": Row(
        "a saved guest into QEMU, indexing included, against QEMU's own source on the device",
        Qemu("Verbena, send --qemu", "rdma", RESTORE, tool="qemu-round-trip"),
        STOCK_RDMA,
        goal=1,
    ),
    "lazy-restore": Row(
        "from the start of that command until the guest runs, by postcopy and without",
        Qemu("Verbena, send --qemu, postcopy", "rdma", (*RESTORE, "--restore=postcopy"),
             tool="qemu-round-trip"),
        (Qemu("Verbena, send --qemu", "rdma", RESTORE, tool="qemu-round-trip"),),
        metric="downtime_ms",
    ),
}
