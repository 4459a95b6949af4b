"""The device's conformance tests on the kernel's Soft-RoCE, which shows that they ask for standard
behaviour. tests/device/differences.cpp lists those that are left out."""

import re

from harness import BUILD, TOOLS


def test_conformance_on_soft_roce(start, note):
    guest = start(TOOLS / "rxe-guest", "-t", 600, "--", BUILD / "tests" / "conformance_tests",
                  "--soft-roce").exits(patience=900)
    passed = int(re.search(r"\[ +PASSED +\] (\d+) test", guest.stdout)[1])
    assert passed > 50
    note(f"{passed} passed")
