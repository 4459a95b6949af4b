"""rdma-core's own test suite, as Debian's python3-pyverbs ships it."""

import collections
import gzip
import re
import sys
from pathlib import Path

import pytest

from harness import UNPRIVILEGED

PACKAGED_SUITE = Path("/usr/share/doc/rdma-core/tests")
FOR_ONE_VENDOR = ("test_mlx5", "test_efa", "test_cuda")
GENERIC_TESTS = 170
LEAST_PASSED = 115


def unpack_suite(folder, interface):
    """The connection-manager tests run only if sysfs names the device's network interface."""
    assert (PACKAGED_SUITE / "run_tests.py").exists(), "dpkg must not exclude /usr/share/doc"
    (folder / "net" / interface).mkdir(parents=True)
    (folder / "tests").mkdir()
    for packed in PACKAGED_SUITE.glob("*.py*"):
        if not packed.name.startswith(FOR_ONE_VENDOR):
            with (gzip.open if packed.suffix == ".gz" else open)(packed, "rt") as file:
                text = file.read().replace("/sys/class/infiniband/{}/device/net/", f"{folder}/net/")
            (folder / "tests" / packed.name.removesuffix(".gz")).write_text(text)


@pytest.mark.parametrize("link", ["auto", "tcp", "roce"])
def test_pyverbs(start, run, two_hosts, folder, note, link):
    unpack_suite(folder, "wire")
    suite = start(*two_hosts[0].prefix, *UNPRIVILEGED, *run, "--link", link, "--", sys.executable,
                  "tests/run_tests.py", "--dev", "verbena0", "--gid", 1, "-v")
    suite.popen.wait(600)
    print(suite.stderr)
    ending = re.search(r"^Ran (\d+) tests.*\n\n(.*)", suite.stderr, re.MULTILINE)
    assert ending, "the suite did not finish"
    others = {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", ending[2])}
    passed = int(ending[1]) - sum(others.values())
    note(f"{passed} passed, " + ", ".join(f"{count} {kind}" for kind, count in others.items()))
    for reason, count in collections.Counter(re.findall(r"skipped (.*)", suite.stderr)).items():
        print(f"{count:3} skipped: {reason}")

    suite.exits()
    assert int(ending[1]) == GENERIC_TESTS and passed >= LEAST_PASSED
    assert "doesn't have net interface" not in suite.stderr
