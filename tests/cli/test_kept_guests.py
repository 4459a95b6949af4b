"""`verbena inspect`, and `send --qemu` with packed files, pipes and sockets."""

import gzip
import os
import shlex
import signal
import socket
import struct
import subprocess

import pytest

from harness import MIB
from harness.process import free_port

XML = b"<domain/>\0"
LIBVIRT = struct.pack("<16s4I60x", b"LibvirtQemudSave", 2, len(XML), 1, 5) + XML


def zstd(data):
    return subprocess.run(["zstd", "-1"], input=data, stdout=subprocess.PIPE, check=True).stdout


def tiny_guest(machine=b"pc", block=b"pc.ram", description=b'{"page_size": 4096}'):
    """One page of data."""
    end = struct.pack(">QBI", 0x10, 0x7e, 1)
    name = bytes([len(block)]) + block
    return b"".join([
        b"QEVM", struct.pack(">IBI", 3, 7, len(machine)), machine,
        struct.pack(">BIB3sIIQ", 1, 1, 3, b"ram", 0, 4, 4096 | 4), name, struct.pack(">Q", 4096),
        end, struct.pack(">BIQ", 3, 1, 8), name, b"x" * 4096, end,
        struct.pack(">BBI", 0, 6, len(description)), description])


@pytest.fixture
def listener(folder):
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(60)
        server.bind(str(folder / "mock"))
        server.listen()
        (folder / "tiny").write_bytes(tiny_guest())
        yield server


@pytest.mark.parametrize("mode, over, pack", [
    ("precopy", "rdma", lambda data: gzip.compress(data, 1)),
    ("precopy", "unix", lambda data: LIBVIRT + data),
    ("postcopy", "unix", lambda data: LIBVIRT + zstd(data))], ids=["gzip", "libvirt", "lazily"])
def test_packed_guest_runs(saved, incoming, start, verbena, folder, userfaultfd, mode, over, pack):
    if mode == "postcopy" and not userfaultfd:
        pytest.skip("QEMU's postcopy needs faults in kernel mode")
    (folder / "packed").write_bytes(pack(saved.read_bytes()))
    target = incoming(over=over, capabilities=["postcopy-ram"] * (mode == "postcopy"))
    sent = start(verbena, "send", "--qemu", f"--mode={mode}", "--json", "packed",
                 target.address).exits().json
    assert target.is_intact()
    assert sent["mode"] == mode and (sent["link"] == "unix") == (over == "unix")


def test_damaged_files_leave_qemu_waiting(saved, incoming, start, verbena, folder):
    target = incoming(over="unix")
    for packed in (gzip.compress(saved.read_bytes(), 0), zstd(saved.read_bytes())):
        damaged = bytearray(packed)
        damaged[len(damaged) // 2] ^= 1
        for data in (damaged, packed[:-2]):
            (folder / "bad").write_bytes(data)
            start(verbena, "send", "--qemu", "bad", target.address).fails("truncated or damaged")
    start(verbena, "send", "--qemu", saved, target.address).exits()
    assert target.is_intact()


@pytest.mark.parametrize("mode, extra, size_mib, remedy", [
    ("precopy", ["-machine", "pc-i440fx-6.2"], 32, "-machine pc-i440fx-7.2"),
    ("precopy", [], 64, "same -m"),
    ("precopy", ["-machine", "hpet=off"], 32, "same devices"),
    ("postcopy", [], 32, "postcopy-ram on")])
def test_refusal_behind_a_socket(saved, incoming, start, verbena, mode, extra, size_mib, remedy):
    target = incoming(*extra, over="unix", size_mib=size_mib)
    start(verbena, "send", "--qemu", f"--mode={mode}", saved, target.address).fails(remedy)


def test_a_pipe_waits_for_qemu(saved, incoming, start, verbena, folder):
    packer = start("zstd", "-1c", saved, stdout=subprocess.PIPE)
    sender = start(verbena, "send", "--qemu", "--connect-wait=60s", "-", f"unix:{folder}/in",
                   stdin=packer.popen.stdout)
    sender.says("Waiting up to")
    target = incoming(over="unix")
    sender.exits()
    assert target.is_intact()


@pytest.mark.parametrize("over", ["unix", "rdma"])
def test_a_pipe_is_not_read_while_nobody_listens(start, verbena, over):
    reader, writer = os.pipe()
    os.write(writer, tiny_guest())
    os.close(writer)
    address = "unix:absent" if over == "unix" else f"rdma:127.0.0.1:{free_port()}"
    with open(reader, "rb") as pipe:
        start(verbena, "send", "--qemu", "--connect-wait=100ms", "-", address,
              stdin=pipe).fails("cannot restore standard input")
        assert pipe.read() == tiny_guest()


def test_a_silent_pipe_can_be_interrupted(listener, start, verbena):
    sender = start(verbena, "send", "--qemu", "-", "unix:mock")
    with listener.accept()[0]:
        sender.signal(signal.SIGINT)
        sender.fails("cancelled")


@pytest.mark.parametrize("reply, complaint", [
    (b"", "silent for 200 ms"), (b"\0\x63\0\0", "unknown message")])
def test_a_socket_that_is_no_qemu(listener, start, verbena, reply, complaint):
    sender = start(verbena, "send", "--qemu", "--timeout=200ms", "tiny", "unix:mock")
    with listener.accept()[0] as connection:
        connection.sendall(reply)
        sender.fails(complaint)


def test_unpacking_names_its_folder_and_leaves_nothing(start, verbena, folder):
    (folder / "packed").write_bytes(gzip.compress(tiny_guest()))
    (folder / "scratch").mkdir()
    start("env", "TMPDIR=absent", verbena, "inspect", "packed").fails("into absent.*set TMPDIR")
    start("env", "TMPDIR=scratch", verbena, "inspect", "packed").exits()
    assert not list((folder / "scratch").iterdir())


def test_endless_input_that_is_no_guest(start, verbena):
    start(verbena, "inspect", "/dev/zero").fails("no QEMU migration stream")


@pytest.mark.parametrize("extra, options", [
    ("-machine q35 -smp 2", "-machine pc-q35-7.2 -m 32776K -smp 2"),
    ("-object memory-backend-ram,id=mem,size=32776K -machine memory-backend=mem",
     "-machine pc-i440fx-7.2 -object memory-backend-ram,id=mem,size=32776K -m 32776K -smp 1")])
def test_inspect(launch, receive, start, verbena, extra, options):
    source, receiver = launch("source", *extra.split()), receive("guest.state", "--json")
    source.boot()
    source.configure([], {"downtime-limit": 2000})
    source.qmp("migrate", {"uri": receiver.address})
    pages = receiver.exits().json["pages"]

    found = start(verbena, "inspect", "guest.state", "--json").exits().json
    assert found["qemu_options"] == options.split() and found["format"] == ["stream"]
    assert found["ram_size"] == source.wait_for_migration()["ram"]["total"] > 32 * MIB
    assert found["zero_size"] == pages["zero"] * 4096
    assert sum(block["size"] for block in found["blocks"]) == found["ram_size"]
    assert {"name": "serial", "count": 1} in found["devices"]
    text = start(verbena, "inspect", "guest.state").exits().stdout
    assert options in text and f"{found['zero_size'] / found['ram_size']:.1%} zeros" in text


def test_inspect_shows_a_files_text_as_text(start, verbena, folder):
    deep = b'{"devices": [{"name": "\\u001b", "x": ' + b"[" * 10 ** 5 + b"]" * 10 ** 5 + b"}]}"
    (folder / "odd").write_bytes(tiny_guest(b"a'; b,c", b"\x1b[2J\xff.ram", deep))
    text = start(verbena, "inspect", "odd").exits().stdout
    [options] = [line for line in text.splitlines() if line.startswith("options")]
    assert "\x1b" not in text and shlex.split(options)[1:] == ["-machine", "a'; b,,c", "-m", "4K"]
    printed = start(verbena, "inspect", "--json", "odd").exits()
    assert printed.stdout.isascii() and printed.json["devices"] == [{"name": "\x1b", "count": 1}]
