"""The demo at its full size, and on the kernel's RDMA stack."""

import pytest

from harness import CONTAINED, TOOLS, UNPRIVILEGED

SETTINGS = {
    "defaults": ([], []),
    "unprivileged": (UNPRIVILEGED, []),
    "TCP link": ([], ["--link=tcp"]),
    "pin-all": ([], ["--pin-all"]),
    "seccomp": (CONTAINED, []),
}


def check(demo, note, device):
    result = demo.exits(patience=600).json
    assert result["verified"] and result["device"] == device
    note("{link} link, {tracker}, {rounds} rounds, paused {downtime_ms} ms".format(**result))


@pytest.mark.parametrize("setting", SETTINGS)
def test_demo(start, verbena, note, setting):
    prefix, options = SETTINGS[setting]
    check(start(*prefix, verbena, "demo", "--json", *options), note, "verbena0")


@pytest.mark.parametrize("options", ["--tracker=auto", "--tracker=bitmap", "--pin-all"])
def test_demo_on_soft_roce(start, verbena, note, options):
    check(start(TOOLS / "rxe-guest", "--", verbena, "demo", "--device=system", "--size=32M",
                "--dirty-set=1M", "--dirty-rate=1M", "--json", options), note, "rxe0")
