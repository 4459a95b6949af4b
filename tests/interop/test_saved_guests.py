"""A running guest goes to a file and back, with Verbena at the other end of a stock QEMU."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, MIB, TOOLS
from harness.qemu import QEMUS

BUSY = ["--workload=dirty", "--working-set=8", "--downtime-limit=2000"]
WAYS = {
    "QEMU loads": ["--restore=qemu"],
    "QEMU loads, pin-all": ["--restore=qemu", "--pin-all"],
    "QEMU saves": ["--save=qemu"],
    "both": [],
    "both, pin-all": ["--pin-all"],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("version", QEMUS)
def test_round_trip(qemu_tool, note, version, way):
    result = qemu_tool("qemu-round-trip", version, "--size=256", *BUSY, *WAYS[way])
    note(f"{result['file_bytes'] >> 20} MiB file; QEMU counts {result['saved']['qemu']['normal']} "
         f"pages with data")


@pytest.mark.parametrize("options", [
    ["--capability=return-path"], ["--capability=return-path", "--capability=switchover-ack"],
    ["--qemu-args=-machine q35"], ["--qemu-args=-machine suppress-vmdesc=on"],
], ids=" ".join)
def test_round_trip_on_10(qemu_tool, options):
    qemu_tool("qemu-round-trip", "10", "--size=64", *BUSY, *options)


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_lazy_restore(qemu_tool, note, link):
    result = qemu_tool("qemu-round-trip", "10", *BUSY, "--restore=postcopy",
                       run_options=["--link", link])
    assert result["restored"]["mode"] == "postcopy" and result["restored"]["pages"]["requested"] > 0
    note(f"runs {result['started_ms']} ms after the connection, {result['downtime_ms']} after the "
         f"start; {result['restored']['pages']['requested']} requests")


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_lazy_restore_on_7_2_every_time(qemu_tool, note, link):
    for _ in range(20):
        qemu_tool("qemu-round-trip", "7.2", "--size=32", *BUSY, "--restore=postcopy",
                  run_options=["--link", link])
    note("20 of 20")


@pytest.mark.parametrize("mode, extra", [
    ("precopy", ""), ("precopy", "-machine suppress-vmdesc=on"), ("postcopy", "")])
@pytest.mark.parametrize("saver, version", [("7.2", "7.2"), ("7.2", "10"), ("10", "10")])
def test_spinning_guest(spinning, start, verbena, saver, version, mode, extra):
    start(QEMUS[version], "--version").exits(patience=600)
    target = spinning(mode, *extra.split(), saver=saver, version=version)
    sender = start(verbena, "send", "--qemu", f"--mode={mode}", "spin.state", target.address)
    assert ("stays connected" in sender.exits().stderr) == (mode == "postcopy" and saver == "7.2")
    # The first look could come before QEMU has noticed the sender's leaving.
    for command in ["query-status", "stop", "cont"]:
        target.qmp(command)
    assert target.qmp("query-status")["running"]


@pytest.mark.parametrize("version, is_helped", [("7.2", True), ("7.2", False), ("10", False)])
def test_spinning_guest_by_the_library(spinning, start, version, is_helped):
    start(QEMUS[version], "--version").exits(patience=600)
    target = spinning("postcopy", version=version)
    sender = start(BUILD / "tests" / "restore_guest", "spin.state", target.address)
    sender.says("give it `stop` and `cont`")
    if is_helped:
        target.qmp("stop")
    if is_helped or version == "10":
        sender.exits()
        target.qmp("cont")
        assert target.qmp("query-status")["running"]
    else:
        sender.fails("ended when it was left")
        assert target.process.wait(60) == -signal.SIGABRT


def test_lazy_restore_names_a_block_that_the_file_lacks(saved, incoming, start, verbena):
    target = incoming("-device", "VGA", capabilities=["postcopy-ram"])
    sender = start(verbena, "send", "--qemu", "--mode=postcopy", "--max-bandwidth=1M", saved,
                   target.address)
    sender.wait_until(lambda: target.qmp("query-status")["running"], "the guest's start")
    # QEMU never answers this read of video memory.
    target.monitor.sendall(json.dumps(
        {"execute": "human-monitor-command", "arguments": {"command-line": "xp 0xa0000"}}).encode())
    sender.fails("vga.vram' that the saved guest lacks.*same devices")


@pytest.mark.parametrize("version", QEMUS)
def test_background_snapshot(qemu_tool, version):
    qemu_tool("qemu-round-trip", version, "--size=64", *BUSY, "--save=qemu",
              "--capability=background-snapshot")


def test_background_snapshot_is_not_taken_over_rdma(source, receive):
    receiver = receive("guest.state")
    source.configure(["background-snapshot"])
    source.qmp("migrate", {"uri": receiver.address})
    receiver.fails("background-snapshot off")
    assert source.wait_for_migration()["status"] == "failed" and source.is_intact()


@pytest.mark.parametrize("version, options", [
    *[(version, way) for version in QEMUS for way in ("--restore=qemu", "", "--pin-all")],
    ("7.2", "--restore=postcopy"),
    ("10", "--restore=postcopy --capability=return-path"),
])
def test_round_trip_on_soft_roce(start, verbena, version, options):
    assert start(TOOLS / "rxe-guest", "-t", 400, "--", TOOLS / "qemu-round-trip",
                 f"--qemu={QEMUS[version]}", f"--verbena={verbena}", "--uri=rdma:192.0.2.1:4444",
                 "--size=16", "--pad", "--workload=dirty", "--working-set=1", "--timeout=300",
                 "--downtime-limit=20000", *options.split()).exits(patience=500).json["verified"]


@pytest.mark.parametrize("capabilities", [[], ["rdma-pin-all"]], ids=["on demand", "pin-all"])
def test_zeros_take_no_memory(launch, receive, note, capabilities):
    source = launch("source", size_mib=3072)  # It never runs, so its RAM stays empty.
    receiver = receive("guest.state")
    source.configure(capabilities, {"downtime-limit": 1})
    source.qmp("migrate", {"uri": receiver.address})
    _, status, usage = os.wait4(receiver.pid, 0)
    assert status == 0 and usage.ru_maxrss * 1024 < 768 * MIB
    note(f"{usage.ru_maxrss >> 10} MiB at the peak, for 3072")


def test_counts_agree_with_qemu(qemu_tool, note):
    saved = qemu_tool("qemu-round-trip", "10", "--size=256")["saved"]
    ours, theirs = saved["pages"], saved["qemu"]
    assert (ours["normal"] + ours["zero"]) * 4096 == theirs["total"]
    # QEMU also counts the zeros in a chunk that has data, and each page that it sends again.
    assert 0 <= theirs["normal"] - ours["normal"] < 1024
    note(f"{ours['normal']} and {ours['zero']}; QEMU {theirs['normal']} and {theirs['duplicate']}")


def ask_shell(vm, command):
    vm.serial.sendall(f"echo ans''wer=$({command})=\n".encode())
    heard = b""
    while not (answer := re.search(rb"answer=(.*)=", heard)):
        heard += vm.guest_says()
    return answer[1]


@pytest.mark.parametrize("version, mode",
                         [("7.2", "precopy"), ("10", "precopy"), ("10", "postcopy")])
def test_linux_still_answers(start, launch, incoming, receive, verbena, folder, version, mode):
    start(TOOLS / "rxe-guest", "--", "true").exits(patience=600)  # Fetches Debian's kernel.
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    shutil.copy(shutil.which("busybox"), folder / "sh")
    subprocess.run("echo sh | busybox cpio -o -H newc >initrd", shell=True, cwd=folder, check=True)
    extra = ["-initrd", folder / "initrd", "-append", "console=ttyS0 quiet rdinit=/sh"]
    machine = {"version": version, "size_mib": 256,
               "kernel": max(cache.glob("rxe-guest/*/boot/vmlinuz-*"))}

    source = launch("source", *extra, **machine)
    source.qmp("cont")
    while source.guest_says() != b"#":
        pass
    ask_shell(source, "i=0; while [ $i -lt 3000 ]; do echo $RANDOM; i=$((i+1)); done >/notes")
    digest = "s=0; while read n; do s=$(((s*31+n)%1000003)); done </notes; echo $s"
    before = ask_shell(source, digest)

    receiver = receive("linux.state")
    source.configure([], {"downtime-limit": 2000})
    source.qmp("migrate", {"uri": receiver.address})
    receiver.exits()
    target = incoming(*extra, capabilities=["postcopy-ram"] * (mode == "postcopy"), **machine)
    start(verbena, "send", "--qemu", f"--mode={mode}", "linux.state", target.address).exits()
    assert int(before) > 0 and ask_shell(target, digest) == before
