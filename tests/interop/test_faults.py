"""The engine and stock QEMU under faults."""

import pytest

from harness.qemu import QEMUS
from harness.torture import count_outcomes


def test_torture(note):
    outcomes = count_outcomes(range(1000, 3000))
    assert outcomes["verified at the destination"] > 0
    note(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))


@pytest.mark.parametrize("version", QEMUS)
def test_qemu_with_late_completions(qemu_tool, version):
    qemu_tool("qemu-migrate", version, "--size=32", "--downtime-limit=5000",
              run_options=["--fault=late-completion=5ms"])
