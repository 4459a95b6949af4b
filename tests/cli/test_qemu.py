"""`verbena receive` and `verbena send --qemu` against Debian's QEMU."""

import signal

import pytest

from harness import MIB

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
