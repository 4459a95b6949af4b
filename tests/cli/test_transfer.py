"""`verbena send` and `verbena receive`, when all goes well."""

import os
import socket

import pytest

from harness import CONTAINED, GIB, MIB, TOOLS, UNPRIVILEGED, injecting
from harness.files import are_identical, space_used, write_noise


@pytest.fixture
def transfer(start, verbena, receive, folder):
    """Moves `file` to `output`, checks it, and returns the results of sender and receiver."""
    def move(file, *options, output=folder / "out", host="127.0.0.1", prefix=()):
        receiver = receive(output, "--json", *options, host=host, prefix=prefix)
        sender = start(*prefix, verbena, "send", file, receiver.address, "--json", *options).exits()
        assert are_identical(file, output), "the sender was told of success too early"
        assert sender.json["status"] == receiver.exits().json["status"] == "completed"
        assert not list(folder.glob(".*"))
        return sender.json, receiver.json
    return move


@pytest.mark.parametrize("link", ["auto", "tcp"])
@pytest.mark.parametrize("size", [0, 1, 4096, 9 * MIB + 1])
def test_a_file_arrives_identical(transfer, folder, size, link):
    sent, received = transfer(write_noise(folder / "in", size), "--link", link)
    assert sent["link"] == received["link"] == {"auto": "local", "tcp": "tcp"}[link]
    assert sent["bytes"]["payload"] == received["bytes"]["payload"] == size
    assert sent["pages"] == received["pages"]


@pytest.mark.parametrize("options", [[], ["--pin-all"]])
def test_holes_and_zeros_neither_travel_nor_take_room(transfer, folder, options):
    with (folder / "in").open("wb") as file:
        file.write(b"a" * MIB + bytes(8 * MIB))
        file.seek(40 * MIB)
        file.write(b"b" * MIB)
        file.truncate(64 * MIB + 5)
    sent, _ = transfer(folder / "in", *options)
    assert sent["bytes"]["payload"] == 2 * MIB
    assert space_used(folder / "out") < 3 * MIB


def test_a_file_far_larger_than_memory(start, verbena, receive, folder):
    size = 256 * GIB
    with (folder / "in").open("wb") as file:
        os.pwrite(file.fileno(), b"end", size - 3)
    receiver = receive("out")
    start(verbena, "send", "in", receiver.address).exits()
    with (folder / "out").open("rb") as file:
        assert os.pread(file.fileno(), 9, size - 4) == b"\0end"


@pytest.mark.parametrize("prefix", [UNPRIVILEGED, CONTAINED, [TOOLS / "deny", "O_TMPFILE"]],
                         ids=["unprivileged", "contained", "no O_TMPFILE"])
def test_with_less_from_the_system(transfer, folder, prefix):
    transfer(write_noise(folder / "in", 3 * MIB), prefix=prefix)


def test_over_ipv6(transfer, folder, new_host):
    if not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("the kernel has no IPv6")
    transfer(write_noise(folder / "in", MIB), host="[::1]", prefix=new_host().prefix)


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_a_link_local_address_keeps_its_scope(start, verbena, receive, folder, two_hosts, link):
    if not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("the kernel has no IPv6")
    for number, host in enumerate(two_hosts, start=1):
        host.do("ip", "address", "add", f"fe80::{number}/64", "dev", "wire", "nodad")
    there = two_hosts[1]
    here = there if link == "auto" else two_hosts[0]
    receiver = receive("out", "--insecure", host="[fe80::2%wire]", prefix=there.prefix)
    assert receiver.address.startswith("rdma:[fe80::2%wire]:")
    sender = start(*here.prefix, verbena, "send", write_noise(folder / "in", MIB), receiver.address,
                   "--insecure", "--json")
    assert sender.exits().json["link"] == {"auto": "local", "tcp": "tcp"}[link]
    assert are_identical(folder / "in", folder / "out")


@pytest.mark.parametrize("faults, warning", [
    (["renameat2:error=EINVAL:when=1"], ""),
    (["fchmod:error=EOPNOTSUPP", "fchown:error=EPERM"], ""),
    (["fsync:error=EINVAL:when=2"], ""),
    (["renameat2:error=EINVAL:when=1", "fsync:error=EIO:when=2"], "may not survive a crash"),
    (["renameat2:error=EIO:when=2", "fsync:error=EIO:when=2"], "may not survive a crash"),
], ids=["no exchange", "no permissions", "no folder sync", "no way back", "the way back fails"])
def test_a_file_that_has_its_name_is_a_success(start, verbena, receive, folder, faults, warning):
    (folder / "out").write_text("old")
    receiver = receive("out", prefix=injecting(*faults))
    start(verbena, "send", write_noise(folder / "in", MIB), receiver.address).exits()
    assert warning in receiver.exits().stderr
    assert are_identical(folder / "in", folder / "out") and not list(folder.glob(".*"))


def test_to_a_name_and_without_the_scheme(start, verbena, receive, folder):
    receiver = receive("out", host="localhost")
    port = receiver.address.rpartition(":")[2]
    sender = start(verbena, "send", write_noise(folder / "in", 5), f"localhost:{port}").exits()
    assert "Sent" in sender.stderr and "Received out (5 B)" in receiver.exits().stderr
    assert sender.stdout == receiver.stdout == ""


def test_between_two_network_namespaces(start, verbena, receive, folder, two_hosts):
    here, there = two_hosts
    file = write_noise(folder / "in", 5 * MIB + 1)
    receiver = receive("out", "--insecure", host=there.address, prefix=there.prefix)
    sender = start(*here.prefix, verbena, "send", file, receiver.address, "--insecure", "--json")
    assert sender.exits().json["link"] == "tcp"
    assert are_identical(file, folder / "out")


def test_a_private_file_stays_private(transfer, folder):
    write_noise(folder / "in", 1).chmod(0o4600)
    transfer(folder / "in")
    assert (folder / "out").stat().st_mode & 0o7777 == 0o600


def test_a_replaced_file_keeps_its_permissions_and_its_links(transfer, folder):
    write_noise(folder / "old", MIB).chmod(0o640)
    (folder / "out").symlink_to("old")
    transfer(write_noise(folder / "in", 10))
    assert (folder / "out").is_symlink() and (folder / "old").stat().st_mode & 0o777 == 0o640


def test_the_longest_name(transfer, folder):
    transfer(write_noise(folder / "in", 10), output=folder / ("n" * 255))


def test_strangers_do_not_end_a_waiting_receiver(start, verbena, receive, run, folder):
    receiver = receive("out")
    _, host, port = receiver.address.split(":")
    for greeting in [b"", b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 4096]:
        with socket.create_connection((host, int(port))) as stranger:
            stranger.sendall(greeting)
    assert start(*run, "rping", "-c", "-a", host, "-p", port, "-C", 1).popen.wait(60) != 0

    with socket.create_connection((host, int(port))):  # This one stays, and says nothing.
        start(verbena, "send", write_noise(folder / "in", MIB), receiver.address).exits()
    receiver.exits()
    assert are_identical(folder / "in", folder / "out")
