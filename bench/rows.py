"""What is compared with what. A new comparison is one more entry in ROWS."""

from dataclasses import dataclass

from bench.contenders import Contender, Demo, Qemu


@dataclass(frozen=True)
class Row:
    work: str
    ours: Contender
    peers: tuple[Contender, ...]  # We are held against the best of these.
    goal: float | None = None  # The least ratio that the project promises.
    metric: str = "total_ms"  # Lower is better.


IDLE = ("--dirty-set=0",)
MULTIFD_UNIX = Qemu("QEMU 10 multifd, unix", "unix", ("--mode=multifd",))
MULTIFD_TCP = Qemu("QEMU 10 multifd, TCP", "tcp", ("--mode=multifd",))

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
}
