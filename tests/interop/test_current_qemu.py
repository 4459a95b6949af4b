"""What differs in the QEMU of Debian's unstable suite, and the socket that every version takes."""

import time

import pytest

from harness import MIB
from harness.process import free_port
from harness.qemu import EVERY_QEMU

BUSY = ["--size=64", "--workload=dirty", "--working-set=8", "--downtime-limit=2000"]
ACK = ["return-path", "switchover-ack"]


@pytest.fixture(autouse=True)
def fetched(start):
    for qemu in EVERY_QEMU.values():
        start(qemu, "--version").exits(patience=600)


@pytest.mark.parametrize("options", [[], ["--pin-all"], ["--restore=qemu"], ["--save=qemu"],
                                     ["--capability=return-path"]], ids=" ".join)
def test_round_trip(qemu_tool, options):
    qemu_tool("qemu-round-trip", "11", *BUSY, *options)


@pytest.mark.parametrize("capabilities", [ACK[:1], ACK], ids=" ".join)
@pytest.mark.parametrize("version, machine", [
    ("11", "pc"), ("11", "pc-i440fx-11.0"), ("11", "microvm"), ("10", "pc"), ("10", "isapc")])
def test_switchover_is_approved_only_if_qemu_can_take_it(launch, receive, version, machine,
                                                         capabilities):
    source = launch("source", "-machine", machine, version=version)
    receiver = receive("state", "--timeout=3s")
    source.qmp("cont")
    source.configure(capabilities, {"max-bandwidth": 100 * MIB, "downtime-limit": 1000})
    source.qmp("migrate", {"uri": receiver.address})
    assert source.wait_for_migration(max_passes=10 ** 6)["status"] == "completed"
    receiver.exits()


def test_failure_of_qemu_is_a_failure_of_the_receiver(launch, receive, folder):
    source = launch("source", "-machine", "microvm", version="11")
    receiver = receive("state", "--timeout=1s")
    source.boot()
    source.configure(["return-path"], {"max-bandwidth": 30 * MIB, "downtime-limit": 1})
    source.qmp("migrate", {"uri": receiver.address})
    time.sleep(4)  # It cannot converge, so the receiver takes it to wait for approval.
    source.qmp("migrate-set-parameters", {"downtime-limit": 2000})
    receiver.fails("switchover-ack.*raise the time-out")
    assert source.wait_for_migration(max_passes=10 ** 6)["status"] == "failed"
    assert source.is_intact() and not (folder / "state").exists()


def test_larger_chunks_are_named_and_work_with_pin_all(launch, incoming, receive, start, verbena):
    chunks = {"x-rdma-chunk-size": 32 * MIB, "downtime-limit": 2000}
    source = launch("source", version="11", size_mib=128)
    source.boot()
    receiver = receive("guest.state")
    source.configure([], chunks)
    source.qmp("migrate", {"uri": receiver.address})
    receiver.fails("x-rdma-chunk-size.*rdma-pin-all")
    assert source.wait_for_migration()["status"] == "failed" and source.is_intact()

    receiver = receive("guest.state")
    source.configure(["rdma-pin-all"])
    source.qmp("migrate", {"uri": receiver.address})
    receiver.exits()
    target = incoming("-global", f"migration.x-rdma-chunk-size={32 * MIB}", version="11",
                      size_mib=128)
    start(verbena, "send", "--qemu", "--pin-all", "guest.state", target.address).exits()
    assert target.is_intact()


def test_postcopy_over_rdma_points_to_the_socket(saved, incoming, start, verbena):
    target = incoming("-machine", "pc-i440fx-7.2", version="11")
    with pytest.raises(RuntimeError, match="RDMA.*postcopy"):
        target.configure(["postcopy-ram"])
    start(verbena, "send", "--qemu", "--mode=postcopy", "--timeout=2s", saved,
          target.address).fails("listen on unix:PATH")


@pytest.mark.parametrize("extra", [[], ["-machine", "suppress-vmdesc=on"]], ids=" ".join)
@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
@pytest.mark.parametrize("version", EVERY_QEMU)
def test_restore_through_a_socket(launch, incoming, receive, start, verbena, note, version, mode,
                                  extra):
    machine = {"version": version, "size_mib": 256}
    source, receiver = launch("source", *extra, **machine), receive("guest.state")
    source.boot()
    source.configure([], {"downtime-limit": 2000})
    source.qmp("migrate", {"uri": receiver.address})
    receiver.exits()
    target = incoming(*extra, over="unix", capabilities=["postcopy-ram"] * (mode == "postcopy"),
                      **machine)
    sent = start(verbena, "send", "--qemu", f"--mode={mode}", "--json", "guest.state",
                 target.address).exits().json
    assert target.is_intact() and target.wait_for_migration()["status"] == "completed"
    assert sent["mode"] == mode and (sent["pages"]["requested"] > 0) == (mode == "postcopy")
    note(f"{sent['total_ms']} ms, {sent['pages']['requested']} requests")


@pytest.mark.parametrize("version", EVERY_QEMU)
def test_a_socket_can_be_left_while_the_guest_spins(spinning, start, verbena, version):
    target = spinning("postcopy", version=version, over="unix")
    sender = start(verbena, "send", "--qemu", "--mode=postcopy", "spin.state", target.address)
    assert "stays connected" not in sender.exits().stderr
    for command in ["query-status", "stop", "cont"]:
        target.qmp(command)
    assert target.qmp("query-status")["running"]


def test_lazy_restore_through_a_tunnel(saved, incoming, start, verbena):
    target = incoming("-machine", "pc-i440fx-7.2", over="unix", version="11",
                      capabilities=["postcopy-ram"])
    between = f"rdma:127.0.0.1:{free_port()}"
    start(verbena, "tunnel", between, target.address).says("Listening")
    start(verbena, "tunnel", "unix:out", between).says("Listening")
    start(verbena, "send", "--qemu", "--mode=postcopy", saved, "unix:out").exits()
    assert target.is_intact()


@pytest.mark.parametrize("extra, size_mib, remedy", [
    ([], 32, "-machine pc-i440fx-7.2"), (["-machine", "pc-i440fx-7.2"], 64, "same -m"),
    (["-machine", "pc-i440fx-7.2,hpet=off"], 32, "same devices")])
@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
@pytest.mark.parametrize("version", ["10", "11"])
def test_another_machine_behind_a_socket(saved, incoming, start, verbena, version, mode, extra,
                                         size_mib, remedy):
    target = incoming(*extra, over="unix", version=version, size_mib=size_mib,
                      capabilities=["postcopy-ram"])
    start(verbena, "send", "--qemu", f"--mode={mode}", saved, target.address).fails(remedy)
