"""Stock QEMUs migrate a self-checking guest through the tunnel."""

import json

import pytest

from harness import MIB, TOOLS
from harness.qemu import EVERY_QEMU
from harness.tunnel import MARKER, reports_of

CONNECTIONS = {"precopy": 1, "multifd": 3, "postcopy": 2}
RUNS = 100


@pytest.fixture
def booted(start, launch, folder):
    """Starts a guest with the marker in its memory, and returns it and its options."""
    def boot(version):
        start(EVERY_QEMU[version], "--version").exits(patience=600)  # The first call may fetch it.
        (folder / "marker").write_text(MARKER * 1000)
        source = launch("source", "-device", f"loader,file={folder}/marker,addr=0x180000",
                        version=version)
        source.boot()
        return source
    return boot


def assert_all_completed(ends, count):
    for end in ends.near, ends.far:
        assert {it["status"] for it in reports_of(end, count)} == {"completed"}, end


@pytest.mark.parametrize("mode", CONNECTIONS)
@pytest.mark.parametrize("version", EVERY_QEMU)
def test_tunnel(tunnel, two_hosts, key, booted, through, note, version, mode):
    ends = tunnel(key, hosts=two_hosts)
    target = through(booted(version), "target", mode, version=version)
    assert_all_completed(ends, CONNECTIONS[mode])
    assert (target.sent["ram"]["postcopy-bytes"] > 0) == (mode == "postcopy")
    note(f"{target.sent['ram']['transferred'] >> 20} MiB in {target.sent['total-time']} ms")


@pytest.mark.parametrize("version", EVERY_QEMU)
def test_tunnel_across_resets(tunnel, two_hosts, key, booted, through, note, version):
    """One guest moves on and on, in each mode by turns."""
    ends = tunnel(key, hosts=two_hosts, relayed={"seed": version, "longest_life": 8 * MIB})
    guest, connections = booted(version), 0
    for run in range(RUNS):
        mode, cuts = list(CONNECTIONS)[run % 3], ends.relay.stderr.count("cut")
        guest = through(guest, f"target-{run}", mode, version=version)
        assert ends.relay.stderr.count("cut") > cuts
        connections += CONNECTIONS[mode]
    assert_all_completed(ends, connections)
    assert "the marker passed" not in ends.relay.stderr
    note(f"{RUNS} of {RUNS}, with {ends.relay.stderr.count('cut')} resets")


def test_tunnel_without_a_key_shows_the_marker(tunnel, booted, through):
    ends = tunnel(relayed={})
    through(booted("7.2"), "target", "precopy")
    assert "the marker passed" in ends.relay.stderr


IN_GUEST = """
limited="prlimit --memlock=8388608 setpriv --bounding-set=-ipc_lock --inh-caps=-all"
for ends in "rdma:$RXE_ADDR:4444 unix:/tmp/in" "unix:/tmp/out rdma:$RXE_ADDR:4444"; do
    $limited "$0" tunnel $ends --key-file=key --timeout=2m --json >>reports 2>log &
    until grep -s Listening log >&2; do kill -0 $! && sleep 0.1 || exit; done
    rm log
done
"$@" --uri=unix:/tmp/out --incoming=unix:/tmp/in
status=$?
kill $(jobs -p) && wait
exit $status
"""


@pytest.mark.parametrize("mode", ["--mode=multifd", "--mode=postcopy --preempt"])
def test_tunnel_on_soft_roce(start, verbena, key, folder, mode):
    """Each end may lock only 8 MiB."""
    start(EVERY_QEMU["10"], "--version").exits(patience=600)
    assert start(TOOLS / "rxe-guest", "-t", 400, "--", "bash", "-c", IN_GUEST, verbena,
                 TOOLS / "qemu-migrate", f"--qemu={EVERY_QEMU['10']}", "--size=16",
                 "--workload=dirty",
                 "--working-set=1", "--timeout=300", "--downtime-limit=20000",
                 *mode.split()).exits(patience=500).json["verified"]
    reports = map(json.loads, (folder / "reports").read_text().splitlines())
    assert {(it["device"], it["security"]) for it in reports} == {("rxe0", "encrypted")}
