"""Keys, safe defaults and limits, as the command offers them."""

import os
import socket

import pytest

from harness import GIB, MIB
from harness.files import are_identical, write_noise
from harness.process import wait_until


@pytest.fixture
def keygen(start, verbena, folder):
    def make(name):
        start(verbena, "keygen", name).exits()
        return folder / name
    return make


def test_a_key_is_private_and_never_replaced(start, verbena, keygen):
    key = keygen("key")
    text = key.read_text()
    assert key.stat().st_mode & 0o777 == 0o600 and text != keygen("other").read_text()
    start(verbena, "keygen", "key").fails("exists; remove it first")
    assert key.read_text() == text


@pytest.mark.parametrize("options, security", [([], "encrypted"),
                                               (["--no-encryption"], "authenticated")])
def test_between_two_hosts(start, verbena, receive, keygen, folder, two_hosts, options, security):
    here, there = two_hosts
    file = write_noise(folder / "in", 5 * MIB + 1)
    (folder / "edited").write_bytes(b"\xef\xbb\xbf" + keygen("key").read_bytes().strip() + b"\r\n")
    receiver = receive("out", "--key-file=key", "--json", *options, host=there.address,
                       prefix=there.prefix)
    send = [*here.prefix, verbena, "send", file, receiver.address]

    start(*send, "--insecure").fails("only senders that hold its key")
    receiver.says("it has no key")
    start(*send, "--key-file", keygen("wrong"), *options).fails("holds another key")
    receiver.says("holds another key")
    sender = start(*send, "--key-file=edited", "--json", *options)
    assert sender.exits().json["security"] == security
    assert receiver.exits().json["security"] == security
    assert are_identical(file, folder / "out")


@pytest.mark.parametrize("words", [
    "receive 0.0.0.0:4444 -o out", "receive [::]:4444 -o out", "send in 10.77.0.9:4444",
    "send --qemu in 10.77.0.9:4444"])
def test_beyond_loopback_needs_a_key_or_consent(start, verbena, new_host, folder, words):
    write_noise(folder / "in", 1)
    command = start(*new_host().prefix, verbena, *words.split())
    command.fails("beyond loopback.*--insecure", status=2)
    assert not (folder / "out").exists()


def test_loopback_is_not_private_on_the_systems_stack(start, verbena, new_host):
    receiver = start(*new_host().prefix, verbena, "receive", "127.0.0.1:4444", "-o", "out",
                     "--device=system")
    receiver.fails("other hosts can reach a listener on 127.0.0.1; give --key-file", status=2)


@pytest.mark.parametrize("words, complaint", [
    ("demo --key-file missing", "cannot read the key file missing"),
    ("demo --key-file /dev/zero", "not a key: it is too long"),
    ("demo --key-file /dev/null", "not a key.*verbena keygen"),
    ("demo --no-encryption", "requires --key-file"),
    ("demo --key-file key --insecure", "excludes"),
    ("send --qemu key 127.0.0.1:1 --key-file key", "QEMU can use no key")])
def test_a_mistake_with_keys(start, verbena, keygen, words, complaint):
    keygen("key")
    start(verbena, *words.split()).fails(complaint, status=2)


def test_idle_connections_keep_no_sender_out(start, verbena, receive, keygen, folder):
    key = f"--key-file={keygen('key')}"
    receiver = receive("out", key, prefix=["prlimit", "--nofile=256"])
    port = int(receiver.address.rpartition(":")[2])
    idlers = [socket.create_connection(("127.0.0.1", port)) for _ in range(300)]
    start(verbena, "send", write_noise(folder / "in", MIB), receiver.address, key,
          "--link=tcp").exits()
    receiver.exits()
    for idler in idlers:
        idler.close()


def test_max_size(start, verbena, receive, folder):
    receiver = receive("out", "--max-size=1M")
    file = write_noise(folder / "in", MIB + 1)
    start(verbena, "send", file, receiver.address).fails("--max-size")
    receiver.fails("1048577 bytes are more than the 1(.0)? MiB")
    assert not (folder / "out").exists()


def test_a_receiver_without_locked_memory_is_not_taken_for_a_stranger(start, verbena, receive,
                                                                      folder):
    receiver = receive("out", prefix=["env", "VERBENA_FAULTS=memlock=64K"])
    sender = start(verbena, "send", write_noise(folder / "in", 1), receiver.address)
    sender.fails("could not set the connection up; see what it says")
    receiver.says("raise the locked-memory limit")


LIMITED = ["prlimit", f"--memlock={8 * MIB}", "env", "VERBENA_FAULTS=memlock=8M"]


@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
@pytest.mark.parametrize("is_encrypted", [False, True])
def test_under_a_locked_memory_limit(start, verbena, keygen, mode, is_encrypted):
    key = [f"--key-file={keygen('key')}"] if is_encrypted else []
    # The workload writes little, so that precopy converges however slow the machine is.
    demo = start(*LIMITED, verbena, "demo", "--size=128M", "--dirty-set=1M", "--dirty-rate=1M",
                 "--json", f"--mode={mode}", *key)
    assert demo.exits().json["verified"]


@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
def test_pin_all_names_a_limit_only_where_it_is_enforced(start, verbena, mode):
    demo = [verbena, "demo", "--size=32M", "--dirty-rate=1M", "--pin-all", "--json",
            f"--mode={mode}"]
    assert start(*LIMITED, *demo).fails("ulimit -l. is 8192 KiB").json["rounds"] == 0
    assert start(*LIMITED[:2], *demo).exits().json["verified"]


@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
def test_holes_take_no_memory(start, verbena, mode):
    demo = start(verbena, "demo", "--size=8M", "--dirty-rate=1M", "--mapping=1T", "--json",
                 f"--mode={mode}")
    usage = wait_until(lambda: (ended := os.wait4(demo.pid, os.WNOHANG))[0] and ended[2], "its end")
    assert demo.json["verified"] and demo.json["pages"]["zero"] > 1000 * GIB // 4096
    is_sanitized = "VERBENA_SANITIZER_RUNTIME" in os.environ  # Its records are not the engine's.
    assert usage.ru_maxrss << 10 < (8 + (512 if is_sanitized else 64)) * MIB
