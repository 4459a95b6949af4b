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
