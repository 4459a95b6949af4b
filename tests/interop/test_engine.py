"""The engine's own tests on the kernel's RDMA stack, which pins memory as an adapter does."""

import re

import pytest

from harness import BUILD, TOOLS

# The Adapter tests bring their own stand-in for the system's library.
IN_GUEST = ('echo 16 >/proc/sys/vm/nr_hugepages && '
            'VERBENA_TEST_SYSTEM_ADDRESS=$RXE_ADDR "$0" "--gtest_filter=-Adapter.*"')


@pytest.mark.parametrize("layer", ["rdma", "memory", "migration"])
def test_engine_on_soft_roce(start, note, layer):
    guest = start(TOOLS / "rxe-guest", "-t", 1500, "--", "bash", "-c", IN_GUEST,
                  BUILD / "tests" / f"{layer}_tests").exits(patience=1800)
    counts = dict(re.findall(r"\[ +(PASSED|SKIPPED) +\] (\d+) test", guest.stdout))
    assert int(counts["PASSED"]) > 0
    note(f"{counts['PASSED']} passed, {counts.get('SKIPPED', 0)} skipped")
