"""What the tests that run whole programs share."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "tools"
BUILD = Path(os.environ.get("VERBENA_BUILD", ROOT / "build"))

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# Prefixes for a command line.
UNPRIVILEGED = (
    ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else [])
CONTAINED = [TOOLS / "deny", "userfaultfd,process_vm_readv,process_vm_writev"]


def injecting(*faults):
    """A prefix under which system calls fail. Each fault is as strace's --inject takes it."""
    calls = ",".join(fault.partition(":")[0] for fault in faults)
    # LeakSanitizer cannot work in a process that is traced.
    return ["env", "LSAN_OPTIONS=detect_leaks=0", "strace", "--output=/dev/null",
            f"--trace={calls}", *(f"--inject={fault}" for fault in faults)]
