"""One stock QEMU migrates a self-checking guest to another, over the device."""

import shlex

import pytest

from harness import TOOLS
from harness.process import free_port

QEMUS = {"7.2": "qemu-system-x86_64", "10": TOOLS / "qemu10"}
MODES = {
    "on demand": [],
    "pin-all": ["--pin-all"],
    # With the usual 30 ms, whether QEMU ever converges would depend on the machine.
    "busy guest": ["--size=256", "--workload=dirty", "--working-set=8", "--downtime-limit=2000"],
}


@pytest.mark.parametrize("link", ["auto", "tcp"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("version", QEMUS)
def test_qemu(start, run, note, version, mode, link):
    start(QEMUS[version], "--version").exits(patience=600)  # The first call may fetch it.
    wrapper = shlex.join(map(str, [*run, "--link", link, "--"]))
    migration = start(TOOLS / "qemu-migrate", "--qemu", QEMUS[version], "--wrap", wrapper,
                      f"--uri=rdma:127.0.0.1:{free_port()}", "--pad", "--timeout=180", *MODES[mode])
    result = migration.exits(patience=200).json
    assert result["verified"]
    note(f"{result['bytes'] >> 20} MiB in {result['total_ms']} ms")
