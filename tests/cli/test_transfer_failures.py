"""`verbena send` and `verbena receive`, when it does not: one line, and nothing lost."""

import os
import signal
import socket

import pytest

from harness import BUILD, MIB, TOOLS, UNPRIVILEGED, injecting
from harness.files import space_used, write_noise
from harness.process import free_port

OLD = "the file that was there before"
PEER_IS_GONE = "disconnect|closed|broke|lost|gone"
RENAMES = "?rename,?renameat,renameat2"


@pytest.fixture(autouse=True)
def nothing_is_lost(folder):
    write_noise(folder / "in", 8 * MIB)
    (folder / "out").write_text(OLD)
    yield
    assert (folder / "out").read_text() == OLD
    assert not list(folder.glob(".*"))


@pytest.fixture
def send(start, verbena):
    return lambda address, *options, file="in", prefix=(): start(
        *prefix, verbena, "send", file, address, "--json", *options)


def is_storing(receiver):
    return any(space_used(entry) for entry, name in receiver.open_files().items()
               if name.startswith(os.readlink(f"/proc/{receiver.pid}/cwd") + "/"))


@pytest.fixture
def under_way(receive, send):
    """Returns a sender and a receiver in the middle of a slow transfer."""
    def begin(*options, prefix=()):
        receiver = receive("out", "--json", *options, prefix=prefix)
        sender = send(receiver.address, "--max-bandwidth=256K", *options)
        receiver.wait_until(lambda: is_storing(receiver), "the first page")
        return sender, receiver
    return begin


def test_nobody_listens(send):
    address = f"127.0.0.1:{free_port()}"
    result = send(address).fails(f"listen.*{address}|{address}.*listen").json
    assert result["status"] == "failed" and address in result["error"]
    assert result["bytes"] == {"payload": 0, "control": 0, "resent": 0, "saved": 0, "total": 0}


def test_the_listener_is_not_verbena(send):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        send(address, "--timeout=500ms").fails(address)


def test_the_port_is_in_use(start, verbena, receive):
    start(verbena, "receive", receive("first").address, "--output=out").fails("in use")


def test_the_name_does_not_resolve(start, verbena, send, new_host):
    offline = new_host().prefix
    send("rdma:nowhere.invalid:4444", prefix=offline).fails("nowhere.invalid")
    start(*offline, verbena, "receive", "nowhere.invalid:1", "-o", "out").fails("nowhere.invalid")


def test_the_address_is_another_hosts(start, verbena, new_host):
    start(*new_host().prefix, verbena, "receive", "10.77.0.9:4444", "-o", "out",
          "--insecure").fails("10.77.0.9")


@pytest.mark.parametrize("file, complaint", [
    ("absent", "cannot send absent: No such file"),
    (".", "directory"),
    ("pipe", "not a file at rest"),
    ("/dev/zero", "not a file at rest"),
])
def test_the_input_is_no_file(send, folder, file, complaint):
    os.mkfifo(folder / "pipe")
    assert send(f"127.0.0.1:{free_port()}", file=file).fails(complaint).json["status"] == "failed"


def test_a_name_stays_text(send):
    name = "a\x1b[2J\nverbena: b\"" + os.fsdecode(b"\xff")
    sender = send(f"127.0.0.1:{free_port()}", file=name).fails(r'a\\x1b\[2J\\x0averbena: b"\\xff')
    assert name[:-1] in sender.json["error"] and "\x1b" not in sender.stdout


@pytest.mark.parametrize("output, complaint", [
    ("absent/out", "No such file"),
    ("closed", "directory"),
    ("closed/", "not the name of a file"),
    ("closed/out", "Permission denied"),
    ("out", "Permission denied"),
    ("pipe", "only an ordinary file"),
    ("loop", "symbolic links"),
    ("n" * 256, "too long"),
])
def test_a_bad_output_is_refused_before_listening(start, verbena, folder, output, complaint):
    (folder / "closed").mkdir(0o555)
    (folder / "out").chmod(0o444)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    receiver = start(*UNPRIVILEGED, verbena, "receive", "127.0.0.1:0", "--output", output)
    assert "Listening" not in receiver.fails(f"cannot write {output}: .*{complaint}").stderr


def test_the_outputs_folder_vanishes_during_the_wait(receive, send, folder):
    (folder / "brief").mkdir()
    receiver = receive("brief/out")
    (folder / "brief").rmdir()
    send(receiver.address).fails("cannot write brief/out")
    receiver.fails("cannot write brief/out")


def test_the_disk_is_full(receive, send, new_host, folder):
    host = new_host()
    (folder / "small").mkdir()
    host.do("mount", "-t", "tmpfs", "-o", "size=1M", "small", folder / "small")
    disk = host.path(folder / "small")
    (disk / "out").write_text(OLD)

    receiver = receive("small/out", prefix=host.prefix)
    send(receiver.address, prefix=host.prefix).fails("No space left")
    receiver.fails("No space left")
    assert os.listdir(disk) == ["out"] and (disk / "out").read_text() == OLD


def test_the_file_is_over_the_size_limit(receive, send):
    receiver = receive("out", prefix=["prlimit", f"--fsize={7 * MIB}"])
    send(receiver.address, "--link=tcp").fails("File too large")
    receiver.fails(f"File too large.*ulimit -f.*{7 * MIB} bytes")


@pytest.mark.parametrize("output, fault", [
    ("out", "fchown"), ("out", "fchmod"), ("out", "fsync"), ("out", "linkat"), ("out", RENAMES),
    ("out", "fsync:when=2"), ("new", RENAMES), ("new", "fsync:when=2"),
])
def test_a_last_step_fails(receive, send, folder, output, fault):
    receiver = receive(output, "--json", prefix=injecting(f"{fault}:error=EIO"))
    for side in (send(receiver.address), receiver):
        assert side.fails(f"cannot write {output}: .*Input/output").json["status"] == "failed"
    assert not (folder / "new").exists()


def test_the_receiver_is_killed_at_the_rename(receive, send, folder):
    receiver = receive("out", prefix=injecting(f"{RENAMES}:error=EIO:signal=KILL"))
    send(receiver.address, "--timeout=1s").fails("see there whether the file has arrived", status=3)
    [draft] = folder.glob(".verbena-*.part")
    draft.unlink()


def test_the_file_shrinks_half_way(under_way, folder):
    sender, receiver = under_way()
    os.truncate(folder / "in", 100)
    sender.fails("in shrank")
    receiver.fails("sender|source")


@pytest.mark.parametrize("offset, complaint", [(0, "in changed"), (8 * MIB, "in grew")])
def test_the_file_is_written_to(receive, send, folder, offset, complaint):
    os.utime(folder / "in", (0, 0))
    receiver = receive("out")
    receiver.signal(signal.SIGSTOP)
    sender = send(receiver.address)
    sender.wait_until(lambda: "socket:" in str(sender.open_files()), "connecting")
    with (folder / "in").open("r+b") as file:
        os.pwrite(file.fileno(), b"x", offset)
    receiver.signal(signal.SIGCONT)
    sender.fails(complaint)
    receiver.fails(complaint)


@pytest.mark.parametrize("regions, complaint", [
    (["ram"], "regions do not match"),
    (["file", "\x1b[2J"], "regions do not match"),
    (["file"], "not this version of `verbena send`"),
])
def test_the_sender_is_another_program(start, receive, regions, complaint):
    receiver = receive("out")
    start(BUILD / "tests" / "foreign_sender", receiver.address, *regions).fails(complaint)
    assert "\x1b" not in receiver.fails(complaint).stderr


@pytest.mark.parametrize("link", ["auto", "tcp"])
@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_one_side_is_killed(under_way, victim, link):
    sides = under_way("--link", link, "--timeout=2s")
    sides[victim].signal(signal.SIGKILL)
    assert sides[1 - victim].fails(PEER_IS_GONE).json["status"] == "failed"


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_one_side_freezes(under_way, victim):
    sides = under_way("--timeout=2s")
    sides[victim].signal(signal.SIGSTOP)
    assert sides[1 - victim].fails("time|progress|silent").json["status"] == "failed"


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_one_side_freezes_for_a_while(under_way, victim):
    sides = under_way("--timeout=4s")
    sides[victim].signal(signal.SIGSTOP)
    sides[1 - victim].says("reconnecting")
    sides[victim].signal(signal.SIGCONT)
    for side in sides:
        side.says("the link is back")
    sides[0].signal(signal.SIGINT)
    assert all(side.fails("cancel").json["reconnections"] >= 1 for side in sides)


@pytest.mark.parametrize("victim, number", [(0, signal.SIGINT), (1, signal.SIGTERM)])
def test_one_side_is_cancelled(under_way, victim, number):
    sides = under_way(prefix=[TOOLS / "deny", "O_TMPFILE"])  # So that there is a draft to remove.
    sides[victim].signal(number)
    assert sides[victim].fails("cancel").json["status"] == "cancelled"
    sides[1 - victim].fails("cancel")


def test_a_waiting_receiver_is_cancelled(receive):
    receiver = receive("out", "--json")
    receiver.signal(signal.SIGINT)
    assert receiver.fails("cancel").json["status"] == "cancelled"
