"""One stock QEMU migrates a self-checking guest to another, over the device."""

import pytest

from harness.qemu import QEMUS

# With the usual 30 ms, whether QEMU ever converges would depend on the machine.
BUSY = ["--size=64", "--workload=dirty", "--working-set=8", "--downtime-limit=2000"]
MODES = {"on demand": [], "pin-all": ["--pin-all"], "postcopy": ["--mode=postcopy"]}
RUNS = 20


@pytest.mark.parametrize("link", ["auto", "tcp"])
@pytest.mark.parametrize("mode", ["on demand", "pin-all"])
@pytest.mark.parametrize("version", QEMUS)
def test_qemu(qemu_tool, note, version, mode, link):
    result = qemu_tool("qemu-migrate", version, *MODES[mode], run_options=["--link", link])
    note(f"{result['bytes'] >> 20} MiB in {result['total_ms']} ms")


@pytest.mark.parametrize("link", ["auto", "tcp"])
@pytest.mark.parametrize("version, mode", [
    (version, mode) for version in QEMUS for mode in MODES if (version, mode) != ("7.2", "postcopy")
])
def test_qemu_every_time(qemu_tool, note, version, mode, link):
    grace = ["--rnr-grace=1s"] if mode == "postcopy" else []
    results = [qemu_tool("qemu-migrate", version, *BUSY, *MODES[mode], "--timeout=60",
                         run_options=["--link", link, *grace]) for _ in range(RUNS)]
    requests = sum(result["postcopy_requests"] for result in results)
    assert (requests > 0) == (mode == "postcopy")
    note(f"{RUNS} of {RUNS}, {requests} page requests")
