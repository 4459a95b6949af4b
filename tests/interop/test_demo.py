"""The demo at its full size, and on the kernel's RDMA stack."""

import pytest

from harness import CONTAINED, TOOLS, UNPRIVILEGED

OUTRUNNING = ["--size=2G", "--dirty-set=1G", "--dirty-rate=8G", "--max-bandwidth=1G"]
SETTINGS = {
    "defaults": ([], []),
    "unprivileged": (UNPRIVILEGED, []),
    "TCP link": ([], ["--link=tcp"]),
    "pin-all": ([], ["--pin-all"]),
    "seccomp": (CONTAINED, []),
    "postcopy": (UNPRIVILEGED, ["--mode=postcopy"]),
    "postcopy, TCP link": (UNPRIVILEGED, ["--mode=postcopy", "--link=tcp"]),
    "outrunning the link": (UNPRIVILEGED, OUTRUNNING),
    "outrunning the TCP link": (UNPRIVILEGED, [*OUTRUNNING, "--link=tcp"]),
    "throttled": ([], [*OUTRUNNING, "--mode=precopy", "--throttle"]),
}


def check(demo, note, device):
    result = demo.exits(patience=600).json
    assert result["verified"] and result["device"] == device
    note("{mode}, {link} link, {tracker}, {rounds} rounds, {downtime_ms} ms pause".format(**result))


@pytest.mark.parametrize("setting", SETTINGS)
def test_demo(start, verbena, note, setting):
    prefix, options = SETTINGS[setting]
    check(start(*prefix, verbena, "demo", "--json", *options), note, "verbena0")


def test_precopy_that_is_outrun_fails_cleanly(start, verbena):
    demo = start(verbena, "demo", "--json", *OUTRUNNING, "--mode=precopy", "--timeout=5s")
    assert demo.fails("not converging").json["source_intact"]


@pytest.mark.parametrize("options", [
    "--tracker=auto", "--tracker=bitmap", "--pin-all", "--mode=postcopy",
    "--mode=postcopy --pin-all", "--dirty-rate=100M --max-bandwidth=2M --size=4M"])
def test_demo_on_soft_roce(start, verbena, note, options):
    check(start(TOOLS / "rxe-guest", "--", verbena, "demo", "--device=system", "--size=32M",
                "--dirty-set=1M", "--dirty-rate=1M", "--json", *options.split()), note, "rxe0")
