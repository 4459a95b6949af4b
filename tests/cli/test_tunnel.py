"""`verbena tunnel`."""

import contextlib
import fcntl
import json
import os
import random
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import KIB, MIB
from harness.process import PATIENCE_S, free_port
from harness.tunnel import MARKER, Tunnel, reports_of

LIMITED = ["env", "VERBENA_FAULTS=memlock=8M"]


@pytest.fixture
def accept(folder):
    """Listens where the far end connects."""
    with socket.create_server(str(folder / "in"), family=socket.AF_UNIX, backlog=512) as listener:
        yield lambda: accept_from(listener)


def accept_from(listener):
    listener.settimeout(PATIENCE_S)
    server, _ = listener.accept()
    server.settimeout(PATIENCE_S)
    return server


def read_all(end):
    return b"".join(iter(lambda: end.recv(MIB), b""))


def assert_echoes(client, server):
    for source, sink in (client, server), (server, client):
        source.sendall(b"ping")
        assert sink.recv(4) == b"ping"


def converse(ends, accept, seed, count, longest):
    """Sends random bytes both ways on many connections at once, and compares them all."""
    chance = random.Random(seed)
    # Nothing but their order pairs the connections up.
    clients = [ends.connect() for _ in range(count)]
    servers = [accept() for _ in range(count)]

    def write(end, data, after, steps):
        if after:
            after.result()
        for at, size in steps:
            end.sendall(data[at:at + size])
        end.shutdown(socket.SHUT_WR)

    def steps_through(data):
        at = 0
        while at < len(data):
            size = chance.randint(1, chance.choice([10, 16_001, 20_000, MIB]))
            yield at, size
            at += size

    with ThreadPoolExecutor(4 * count) as pool:
        checks, writers = [], []
        for pair in zip(clients, servers):
            heard = [pool.submit(read_all, end) for end in pair]
            # One end may speak only when the other has closed its half.
            waiter = chance.choice([0, 1, None])
            for side, end in enumerate(pair):
                most = chance.choice([0, 100, longest, longest])
                data = chance.randbytes(chance.randint(0, most))
                after = heard[side] if side == waiter else None
                writers.append(pool.submit(write, end, data, after, list(steps_through(data))))
                checks.append((data, heard[1 - side]))
        are_right = [heard.result() == data for data, heard in checks]
        assert all(are_right) and not any(it.exception() for it in writers), (ends.near, ends.far)
    for end in clients + servers:
        end.close()
    return [len(data) for data, _ in checks]


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_random_streams_arrive_whole_and_in_order(tunnel, accept, key, link):
    ends = tunnel(key, f"--link={link}")
    sizes = converse(ends, accept, seed=link, count=40, longest=2 * MIB)
    for end, sent, received in (ends.near, "sent", "received"), (ends.far, "received", "sent"):
        reports = reports_of(end, 40)
        assert {(it["status"], it["security"]) for it in reports} == {("completed", "encrypted")}
        assert [it["bytes"][way] for it in reports for way in (sent, received)] == sizes
    ends.stop()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_they_do_so_across_cuts(tunnel, accept, key, seed):
    ends = tunnel(*[key] * (seed != 3), relayed={"seed": seed, "longest_life": MIB})
    converse(ends, accept, seed, count=16, longest=2 * MIB)
    for end in ends.near, ends.far:
        reports = reports_of(end, 16)
        assert {it["status"] for it in reports} == {"completed"}, end
        assert sum(it["reconnections"] for it in reports) > 0
    ends.stop()


def test_they_do_so_with_little_locked_memory(tunnel, accept, key):
    converse(tunnel(key, prefix=LIMITED), accept, seed=4, count=6, longest=8 * MIB)


@pytest.mark.parametrize("has_key", [False, True])
@pytest.mark.parametrize("copies", [1, 10_000])
def test_a_key_hides_the_bytes(tunnel, accept, key, has_key, copies):
    ends = tunnel(*[key] * has_key, relayed={})
    with ends.connect() as client, accept() as server:
        client.sendall(MARKER.encode() * copies)
        client.shutdown(socket.SHUT_WR)
        assert read_all(server) == MARKER.encode() * copies
    assert ("the marker passed" in ends.relay.stderr) != has_key


def test_a_stalled_reader_holds_up_only_its_writer(tunnel, accept):
    ends = tunnel("--timeout=2s")
    with ends.connect() as writer, accept() as reader:
        writer.settimeout(3)  # Longer than the tunnel's, which is not for stalls.
        written = 0
        with pytest.raises(TimeoutError):
            while written < 64 * MIB:
                written += writer.send(bytes(MIB))
        assert written < 8 * MIB
        with ends.connect() as client, accept() as server:
            assert_echoes(client, server)
        writer.shutdown(socket.SHUT_WR)
        assert len(read_all(reader)) == written


def test_an_answer_arrives_though_the_question_was_not_read(tunnel, accept):
    ends = tunnel()
    with ends.connect() as client:
        with accept() as server:
            client.sendall(bytes(100 * KIB))
            server.sendall(b"no")
        assert client.recv(2) == b"no"


@contextlib.contextmanager
def tcp_connection(tunnel, *options, **more):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = tunnel(*options, **more,
                      ends=("tcp:127.0.0.1:0", f"tcp:127.0.0.1:{listener.getsockname()[1]}"))
        address = ("127.0.0.1", int(ends.near.address.rpartition(":")[2]))
        with socket.create_connection(address, PATIENCE_S) as client:
            with accept_from(listener) as server:
                assert_echoes(client, server)
                yield ends, client, server


def assert_are_reset(*programs):
    for program in programs:
        with pytest.raises(ConnectionResetError):
            program.recv(1)


@pytest.mark.parametrize("number, complaint", [(signal.SIGKILL, "lost the"),
                                               (signal.SIGTERM, "cancelled")])
@pytest.mark.parametrize("victim, other", [("near", "far"), ("far", "near")])
def test_both_programs_see_the_loss_of_an_end(tunnel, victim, other, number, complaint):
    with tcp_connection(tunnel) as (ends, client, server):
        getattr(ends, victim).signal(number)
        assert_are_reset(client, server)
    getattr(ends, other).says(f"connection 1 failed: .*{complaint}")
    assert reports_of(getattr(ends, other), 1)[0]["status"] in ("failed", "cancelled")


def test_an_outage_that_outlasts_the_timeout_ends_only_its_connections(tunnel):
    with tcp_connection(tunnel, "--timeout=2s", relayed={}) as (ends, client, server):
        ends.relay.signal(signal.SIGSTOP)
        assert_are_reset(client, server)
    for end in ends.near, ends.far:
        end.says("connection 1 failed: timed out: .* has fallen silent")
        assert end.is_running()


def test_one_programs_reset_reaches_the_other(tunnel):
    with tcp_connection(tunnel) as (_, client, server):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
        client.close()
        assert_are_reset(server)


def test_it_serves_on_when_nothing_listens_at_the_far_end(tunnel, folder):
    ends = tunnel()
    with ends.connect() as client:
        assert client.recv(1) == b""
    for end in ends.near, ends.far:
        end.says("connection 1 failed: .*cannot connect to unix:in.*start the program")
    with socket.create_server(str(folder / "in"), family=socket.AF_UNIX) as listener:
        with ends.connect() as client, accept_from(listener) as server:
            assert_echoes(client, server)


def test_a_connection_waits_for_a_far_end_that_starts_late(start, verbena, accept, folder):
    address = f"rdma:127.0.0.1:{free_port()}"
    near = start(verbena, "tunnel", "unix:out", address)
    near.says("Listening")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(folder / "out"))
        near.says("trying again")
        start(verbena, "tunnel", address, "unix:in")
        with accept() as server:
            assert_echoes(client, server)


def test_senders_share_the_far_end_and_strangers_do_not(start, verbena, tunnel, accept, key):
    ends = tunnel(key)
    start(verbena, "keygen", "wrong").exits()
    second = start(verbena, "tunnel", "unix:second", ends.far.address, key)
    stranger = start(verbena, "tunnel", "unix:stranger", ends.far.address, "--key-file=wrong")
    second.says("Listening")
    stranger.says("Listening")
    with ends.connect("stranger") as client:
        assert client.recv(1) == b""
    stranger.says("connection 1 failed: .*holds another key")
    start(verbena, "send", "key", ends.far.address, key).fails("is a `verbena tunnel`")
    with ends.connect() as first, accept() as first_server:
        with ends.connect("second") as client, accept() as server:
            assert_echoes(client, server)
        assert_echoes(first, first_server)


def test_receive_turns_a_tunnel_away(start, verbena, receive, folder):
    receiver = receive("file")
    near = start(verbena, "tunnel", "unix:out", receiver.address)
    near.says("Listening")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(folder / "out"))
        near.says("connection 1 failed: .*a tunnel needs another tunnel")
    assert receiver.is_running()


def test_its_socket_is_private_and_replaces_only_an_abandoned_one(start, verbena, folder):
    def listen(*options):
        return start(verbena, "tunnel", "unix:out", "rdma:127.0.0.1:1", *options)

    path = folder / "out"
    first = listen()
    first.says("Listening")
    assert path.stat().st_mode & 0o777 == 0o600
    listen().fails("cannot listen on unix:out: Address already in use")
    first.signal(signal.SIGKILL)
    first.exits(-signal.SIGKILL)
    assert "connection" not in first.stderr

    second = listen("--socket-mode=660")
    second.says("Listening")
    assert path.stat().st_mode & 0o777 == 0o660
    second.signal(signal.SIGTERM)
    second.exits()
    assert not path.exists()

    path.write_text("data")
    listen().fails("is no socket")
    assert path.read_text() == "data"


@pytest.mark.parametrize("words, complaint", [
    ("unix:a unix:b", "one of FROM and TO must be rdma:"),
    ("rdma:127.0.0.1:1 rdma:127.0.0.1:2", "one of FROM and TO must be rdma:"),
    ("a rdma:127.0.0.1:1", "neither unix:PATH nor tcp:HOST:PORT"),
    (f"unix:{'a' * 108} rdma:127.0.0.1:1", "at most 107 bytes"),
    ("unix:a rdma:127.0.0.1:0", "needs the far end's port"),
    ("rdma:127.0.0.1:0 tcp:127.0.0.1:0", "needs the program's port"),
    ("unix:a rdma:10.77.0.9:1", "beyond loopback.*--insecure"),
    ("rdma:0.0.0.0:1 unix:a", "beyond loopback.*--insecure"),
    ("tcp:0.0.0.0:1 rdma:127.0.0.1:1 --key-file key", "no key protects.*--insecure"),
    ("unix:a rdma:127.0.0.1:1 --socket-mode 999", "not a mode in octal")])
def test_a_mistake(start, verbena, new_host, key, words, complaint):
    start(*new_host().prefix, verbena, "tunnel", *words.split()).fails(complaint, status=2)


def test_the_bandwidth_limit_progress_and_the_report(tunnel, accept, folder):
    ends = tunnel("--max-bandwidth=2M", "--progress=json", "--report=page.html")
    began = time.monotonic()
    with ends.connect() as client, accept() as server, ThreadPoolExecutor() as pool:
        heard = pool.submit(read_all, server)
        client.sendall(bytes(MIB))
        client.shutdown(socket.SHUT_WR)
        assert len(heard.result()) == MIB
    assert time.monotonic() - began > 0.4
    reports_of(ends.near, 1)
    updates = [json.loads(it) for it in ends.near.stderr.splitlines() if it.startswith("{")]
    assert updates and all(it["phase"] == "stream" and it["payload"] <= MIB for it in updates)
    page = (folder / "page.html").read_text()
    assert "Throughput" in page and "1.0 MiB" in page and "Pause" not in page


def test_a_running_guest_crosses_a_link_that_breaks(tunnel, two_hosts, key, source, through,
                                                    userfaultfd):
    if not userfaultfd:
        pytest.skip("the kernel forbids this user the userfaultfd that QEMU needs")
    ends = tunnel(key, hosts=two_hosts, relayed={"seed": 1, "longest_life": 16 * MIB},
                  prefix=LIMITED)
    through(through(source, "second", "multifd"), "third", "postcopy")
    assert "cut" in ends.relay.stderr
    for end in ends.near, ends.far:
        assert {it["status"] for it in reports_of(end, 5)} == {"completed"}, end


def text_of(size):
    return bytes(random.Random(1).choices(b"abcd", k=MIB)) * (size // MIB)


@pytest.mark.parametrize("has_cuts", [False, True])
def test_it_compresses_what_shrinks(tunnel, accept, key, has_cuts):
    ends = tunnel(key, "--compress", "--max-bandwidth=20M",
                  relayed={"longest_life": MIB} if has_cuts else None)
    data = text_of(6 * MIB) + random.Random(2).randbytes(2 * MIB)
    with ends.connect() as client, accept() as server, ThreadPoolExecutor() as pool:
        heard = pool.submit(read_all, server)
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        assert heard.result() == data
    for end in ends.near, ends.far:
        assert 3 * MIB < reports_of(end, 1)[0]["bytes"]["saved"] < 5 * MIB


def test_a_reset_that_its_writer_meets_is_no_clean_end(tunnel):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = tunnel("--timeout=1s",
                      ends=("tcp:127.0.0.1:0", f"tcp:127.0.0.1:{listener.getsockname()[1]}"))
        with socket.create_connection(("127.0.0.1", ends.near.address.split(":")[2])) as client:
            with accept_from(listener) as server:
                client.settimeout(0.5)
                with pytest.raises(TimeoutError):
                    client.sendall(bytes(256 * MIB))
                server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.settimeout(PATIENCE_S)
            with pytest.raises(ConnectionResetError):
                read_all(client)


def test_an_answer_waits_for_a_slow_reader_though_its_writer_has_gone(tunnel, accept):
    ends, answer = tunnel("--timeout=1s"), text_of(MIB)
    with ends.connect() as client:
        with accept() as server:
            server.sendall(answer)
        client.sendall(b"?")
        time.sleep(2)
        assert read_all(client) == answer


def test_a_log_that_nobody_reads_holds_up_no_connection(start, verbena, accept, folder):
    unread, log = os.pipe()
    fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4 * KIB)
    far = start(verbena, "tunnel", "rdma:127.0.0.1:0", "unix:in", "--json", stdout=log)
    near = start(verbena, "tunnel", "unix:out", far.says(r"Listening on (\S+)\n")[1])
    near.says("Listening")
    ends = Tunnel(folder, near, far, None)
    for _ in range(60):
        with ends.connect() as client, accept() as server:
            assert_echoes(client, server)
    ends.stop()
    for end in unread, log:
        os.close(end)
