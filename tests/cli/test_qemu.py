"""`verbena receive` and `verbena send --qemu` against Debian's QEMU."""

import os
import select
import signal
import subprocess

import pytest

from harness import MIB, injecting
from harness.process import PATIENCE_S

BUSY = ["--size=32", "--workload=dirty", "--working-set=4", "--downtime-limit=2000"]


def still_runs(vm):
    return vm.wait_for_migration()["status"] in ("failed", "cancelled") and vm.is_intact()


def test_round_trip(qemu_tool):
    result = qemu_tool("qemu-round-trip", "7.2", *BUSY)
    saved, restored = result["saved"], result["restored"]
    assert saved["protocol"] == restored["protocol"] == "qemu"
    assert saved["pages"] == restored["pages"]
    assert (saved["pages"]["normal"] + saved["pages"]["zero"]) * 4096 == saved["qemu"]["total"]
    assert 0 < result["file_bytes"] - saved["bytes"]["payload"] < MIB


def test_file_is_private(saved):
    assert saved.stat().st_mode & 0o777 == 0o600


def test_source_that_asks_for_postcopy_keeps_running(source, receive, folder):
    receiver = receive("guest.state")
    source.configure(["postcopy-ram"])
    source.qmp("migrate", {"uri": receiver.address})
    receiver.fails("migrate_set_capability postcopy-ram off")
    assert still_runs(source) and not (folder / "guest.state").exists()


@pytest.mark.parametrize("capability", ["return-path", "multifd"])
def test_receiver_outlasts_a_source_that_never_begins(source, receive, capability):
    receiver = receive("guest.state")
    source.configure([capability])
    source.qmp("migrate", {"uri": receiver.address})
    receiver.says(f"{capability} off")
    assert still_runs(source) and receiver.is_running()


def test_full_disk_leaves_the_guest_running(source, receive, folder, new_host):
    host = new_host()
    (folder / "small").mkdir()
    host.do("mount", "-t", "tmpfs", "-o", "size=1m", "small", "small")
    only_mounts = [word for word in host.prefix if word != "--net"]
    receiver = receive("small/guest.state", prefix=only_mounts)
    source.configure([], {"downtime-limit": 2000})
    source.qmp("migrate", {"uri": receiver.address})
    receiver.fails("cannot write.*No space")
    assert still_runs(source) and not list(host.path(folder / "small").iterdir())


@pytest.mark.parametrize("end", ["cancel", "kill", "interrupt"])
def test_ended_half_way(source, receive, folder, end):
    receiver = receive("guest.state")
    source.configure([], {"max-bandwidth": MIB})
    source.qmp("migrate", {"uri": receiver.address})
    receiver.wait_until(lambda: source.qmp("query-migrate")["status"] == "active", "pages")
    {"cancel": lambda: source.qmp("migrate_cancel"), "kill": source.process.kill,
     "interrupt": lambda: receiver.signal(signal.SIGINT)}[end]()
    receiver.fails("was cancelled")
    assert not (folder / "guest.state").exists()
    assert end == "kill" or still_runs(source)


@pytest.mark.parametrize("extra, size_mib, remedy", [
    (["-machine", "pc-i440fx-6.2"], 32, "-machine pc-i440fx-7.2"),
    ([], 64, "same -m .*pc.ram of 32776 KiB"),
    (["-machine", "hpet=off"], 32, "same devices"),
])
def test_another_machine(saved, incoming, start, verbena, extra, size_mib, remedy):
    target = incoming(*extra, size_mib=size_mib)
    start(verbena, "send", "--qemu", saved, target.address).fails(remedy)


def test_truncated_file_leaves_qemu_waiting(saved, incoming, start, verbena, folder):
    (folder / "cut").write_bytes(saved.read_bytes()[:-100])
    target = incoming()
    start(verbena, "send", "--qemu", "cut", target.address).fails("cut: the file is truncated")
    start(verbena, "send", "--qemu", saved, target.address).exits()
    assert target.is_intact()


def test_postcopy_needs_the_capability(saved, incoming, start, verbena):
    start(verbena, "send", "--qemu", "--mode=postcopy", "--timeout=1s", saved,
          incoming().address).fails("postcopy-ram on")


@pytest.mark.parametrize("extra", [[], ["-machine", "suppress-vmdesc=on"]], ids=" ".join)
def test_qemu_need_not_hang_up(spinning, start, verbena, extra):
    target = spinning("precopy", *extra)
    start(verbena, "send", "--qemu", "spin.state", target.address).exits()
    assert target.qmp("query-status")["running"]


def test_a_lazy_restore_stays_connected_until_qemu_hangs_up(spinning, start, verbena, userfaultfd):
    if not userfaultfd:
        pytest.skip("QEMU's postcopy needs faults in kernel mode")
    target = spinning("postcopy")
    sender = start(verbena, "send", "--qemu", "--mode=postcopy", "spin.state", target.address,
                   stdout=subprocess.PIPE)
    holder = os.pidfd_open(int(sender.says(r"process (\d+) stays connected")[1]))
    assert select.select([sender.exits().popen.stdout], [], [], 0)[0], "a pipeline would go on"
    assert target.qmp("query-status")["running"] and not select.select([holder], [], [], 0)[0]

    target.qmp("stop")
    assert select.select([holder], [], [], PATIENCE_S)[0]
    target.qmp("cont")
    assert target.qmp("query-status")["running"]


def test_a_guest_that_cannot_take_its_name_is_kept(source, receive, folder):
    (folder / "guest.state").write_text("old")
    receiver = receive("guest.state", prefix=injecting("fsync:error=EIO:when=2"))
    source.configure([], {"downtime-limit": 2000})
    source.qmp("migrate", {"uri": receiver.address})
    receiver.fails("Input/output.*`cont`")
    [draft] = folder.glob(".verbena-*")
    assert draft.name in receiver.stderr and draft.read_bytes().startswith(b"QEVM")
    assert (folder / "guest.state").read_text() == "old"
