"""The RoCE link from outside: stock programs, the command, and packets that a script makes."""

import contextlib
import json
import random
import re
import signal
import socket
import struct
import sys
import zlib

import pytest

from harness import MIB, UNPRIVILEGED
from harness.files import are_identical, write_noise
from harness.process import PATIENCE_S

HERE = "127.0.0.1"


@pytest.fixture
def host(new_host):
    return new_host()


@pytest.fixture
def on_roce(start, run, host):
    def start_program(command, *options, at=host, prefix=()):
        return start(*at.prefix, *prefix, *run, "--link=roce", *options, "--", *command.split())
    return start_program


@pytest.fixture
def rping(on_roce):
    def start_server(*options, port=7174, address=HERE, count=20, **where):
        server = on_roce(f"rping -s -a {address} -p {port} -C {count} -S 9000 -V", *options,
                         **where)
        server.listens(port)
        server.call = lambda *its_options, to=address, **its_place: on_roce(
            f"rping -c -a {to} -p {port} -C {count} -S 9000 -V", *its_options, **its_place)
        return server
    return start_server


def packets_in(capture):
    """Each is its IPv4 or IPv6 and UDP headers, and the rest."""
    data, at, packets = capture.read_bytes(), 24, []
    while at < len(data):
        size, = struct.unpack_from("I", data, at + 8)
        record, at = data[at + 16:at + 16 + size], at + 16 + size
        headers = 28 if record[0] >> 4 == 4 else 48
        packets.append((record[:headers], record[headers:]))
    return packets


def icrc_of(headers, packet):
    masked = bytearray(headers + packet[:-4])
    for at in (1, 8, 10, 11, 26, 27, 32) if len(headers) == 28 else (1, 2, 3, 7, 46, 47, 52):
        masked[at] = 0xff
    masked[0] |= 0x0f * (len(headers) == 48)
    return struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))


@pytest.mark.parametrize("address", [HERE, "::1"])
def test_a_capture_has_each_packet_once_with_its_icrc(start, run, host, folder, address):
    both = (f"rping -s -a {address} -C 3 -S 9000 & until grep -q roce/1/listener /proc/net/unix; "
            f"do kill -0 $! || exit; done; rping -c -a {address} -C 3 -S 9000 && wait $!")
    start(*host.prefix, *run, "--link=roce", "--pcap=all.pcap", "--", "sh", "-c", both).exits()
    packets = packets_in(folder / "all.pcap")
    assert all(packet[-4:] == icrc_of(headers, packet) for headers, packet in packets)
    assert [packet[0] for _, packet in packets].count(0x0e) == 3  # The middle of a READ's response.
    assert [packet[37] for _, packet in packets if packet[0] == 0x64][:3] == [0x10, 0x13, 0x14]


def test_two_hosts_keep_to_the_routes_mtu(rping, on_roce, two_hosts, folder):
    here, there = two_hosts
    server = rping("--pcap=server.pcap", address="0.0.0.0", at=there)
    server.call(to=there.address, at=here).exits()
    server.exits()
    assert max(len(packet) for _, packet in packets_in(folder / "server.pcap")) == 1024 + 32

    shown = on_roce("ibv_devinfo", f"--address={here.address}", at=here).exits().stdout
    assert re.search(r"active_mtu:\s+1024", shown)
    here.do("ip", "link", "set", "wire", "mtu", 9000)
    client = rping(address="0.0.0.0", at=there).call("--check", to=there.address, at=here)
    client.says("status 26: the path MTU is too large for the peer")


def test_a_run_survives_each_fault_of_packets(rping, folder):
    faults = [f"--fault={kind},p=4%" for kind in ("lose", "reorder", "duplicate", "corrupt",
                                                  "lose,on=recv")]
    server = rping(*faults, "--seed=1", "--check", count=100)
    client = server.call(*faults, "--seed=2", "--check", "--trace=trace.json")
    for end in client.exits(), server.exits():
        assert "never fired" not in end.stderr
        assert re.search(r"totals: .*, \d+ dropped packets", end.stderr)
        for reason in "ICRC is wrong", "a fault says so", "duplicate":
            assert re.search(f"drops a packet.*{reason}", end.stderr), end
    events = json.loads((folder / "trace.json").read_text())
    assert "retransmission" in {it["name"] for it in events}


@pytest.mark.parametrize("message", [1, 2], ids=["REQ and REP", "RTU"])
def test_a_lost_message_of_the_manager_is_repeated(rping, message):
    fault = f"--fault=lose,on=cm,nth={message}"
    server = rping(*[fault] * (message == 1))
    assert "fires at packet" in server.call(fault).exits().stderr
    server.exits()


def test_processes_share_an_address_and_outlive_each_other(rping):
    servers = [rping(port=7000 + number) for number in range(4)]
    steady = rping(count=10_000_000, port=7100)
    steady_client = steady.call()
    for victim in servers[0], servers[2]:
        victim.signal(signal.SIGKILL)
        victim.exits(-signal.SIGKILL)
    servers[3].signal(signal.SIGSTOP)
    for server in servers[1], rping(port=7000), rping(port=7002):
        server.call().exits()
        server.exits()
    servers[3].signal(signal.SIGCONT)
    servers[3].call().exits()
    assert steady.is_running() and steady_client.is_running()
    assert not steady.stderr + steady_client.stderr


def test_a_capture_has_the_requests_that_another_process_passed_on(rping, folder):
    rping(port=7173)
    for port in range(7174, 7182):
        server = rping(f"--pcap={port}.pcap", port=port, count=1)
        server.call().exits()
        assert packets_in(folder / f"{port}.pcap")[0][1][37] == 0x10


def test_a_port_number_has_one_listener(rping, on_roce):
    rping(address="0.0.0.0")
    for address in "0.0.0.0", HERE:
        on_roce(f"rping -s -a {address}").says("rdma_bind_addr: Address already in use")


def test_another_users_port_is_named(rping, on_roce, start, verbena, host):
    if not UNPRIVILEGED:
        pytest.skip("the kernel lets only root become another user")
    rping(prefix=UNPRIVILEGED)
    refused = on_roce(f"rping -s -a {HERE} -p 1")
    refused.says("port 4791 of 127.0.0.1.*user 65534 has it.*another addr")
    start(*host.prefix, verbena, "receive", f"{HERE}:1", "--link=roce", "-oout").fails("port 4791")
    checks = start(*host.prefix, verbena, "doctor", "--json").exits().json["checks"]
    assert not next(it for it in checks if it["name"] == "RoCE port")["ok"]
    rping(address="127.0.0.2")


def test_only_the_addresses_that_a_program_names_are_bound(rping, start, host):
    rping()
    listed = start(*host.prefix, "ss", "-Hanu").exits().stdout
    assert set(re.findall(r"(\S+):\d+ ", listed)) == {HERE}


@contextlib.contextmanager
def stranger_in(host, start):
    """A UDP socket on 127.0.0.9 of that host, at RoCE's port."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        start(*host.prefix, sys.executable, "-c", "import socket as s; udp = s.socket(type=2);"
              "udp.bind(('127.0.0.9', 4791));"
              "s.send_fds(s.socket(fileno=0), [b'.'], [udp.fileno()])",
              stdin=theirs).exits()
        with socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0]) as udp:
            udp.settimeout(PATIENCE_S)
            yield udp


def sealed(packet):
    size = len(packet)
    headers = (struct.pack("!BBHHHBBH", 0x45, 0, 28 + size, 0, 0x4000, 64, 17, 0) +
               bytes([127, 0, 0, 9, 127, 0, 0, 1]) + struct.pack("!HHHH", 4791, 4791, 8 + size, 0))
    return packet[:-4] + icrc_of(headers, packet)


def test_a_strangers_packets_change_nothing(rping, start, host, folder):
    server = rping("--check", "--pcap=server.pcap", count=2000)
    client, chance = server.call(), random.Random(1)
    server.wait_until(lambda: (folder / "server.pcap").stat().st_size > 50_000, "traffic")
    client.signal(signal.SIGSTOP)
    # None of the manager's, some of which rightly draw an answer.
    models = [packet for _, packet in packets_in(folder / "server.pcap")[:20]
              if packet[5:8] != b"\0\0\1"]
    request = packets_in(folder / "server.pcap")[0][1]
    with stranger_in(host, start) as udp:
        for _ in range(2000):
            packet = bytearray(chance.choice(models)[:chance.choice([0, 3, 16, 20, 64, 5000])])
            for _ in range(chance.randrange(3) if packet else 0):
                packet[chance.randrange(min(len(packet), 32))] = chance.randrange(256)
            is_whole = len(packet) >= 16 and chance.random() < 0.8
            udp.sendto(sealed(bytes(packet)) if is_whole else packet, (HERE, 4791))
        client.signal(signal.SIGCONT)
        # A request for a port that nobody listens on is all that it answers.
        udp.sendto(sealed(request[:58] + b"\0\1" + request[60:]), (HERE, 4791))
        answer = udp.recv(1000)
        assert (answer[37], answer[55]) == (0x12, 8)
    client.exits()
    for reason in "too short", "ICRC is wrong", "between other addresses":
        assert reason in server.exits().stderr


def test_a_file_and_a_tunnel_take_the_link(start, verbena, receive, tunnel, key, two_hosts, folder):
    here, there = two_hosts
    file, options = write_noise(folder / "in.mem", 9 * MIB + 1), ["--link=roce", key, "--json"]
    receiver = receive("copy", *options, host=there.address, prefix=there.prefix)
    sent = start(*here.prefix, verbena, "send", file, receiver.address, *options).exits().json
    assert sent["link"] == receiver.exits().json["link"] == "roce"
    assert are_identical(file, folder / "copy")

    ends = tunnel("--link=roce", key, hosts=two_hosts)
    with socket.create_server(str(folder / "in"), family=socket.AF_UNIX) as listener:
        with ends.connect() as client, listener.accept()[0] as server:
            client.sendall(bytes(100_000))
            assert server.recv(100_000, socket.MSG_WAITALL) == bytes(100_000)
    ends.near.wait_until(lambda: '"link":"roce"' in ends.near.stdout, "its report")


@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
def test_the_engine_migrates_on_it(start, verbena, host, userfaultfd, mode):
    result = start(*host.prefix, verbena, "demo", "--link=roce", "--size=32M", "--dirty-set=4M",
                   f"--mode={mode}", "--json").exits().json
    assert (result["verified"], result["link"], result["mode"]) == (True, "roce", mode)


def test_a_process_that_exits_says_goodbye(build, on_roce, folder):
    program = build("device/roce/leaves.c", "-lrdmacm")
    server = on_roce("stdbuf -oL rping -s -d -a 127.0.0.1", "--pcap=server.pcap")
    server.listens(7174)
    on_roce(str(program)).exits()
    server.wait_until(lambda: "EVENT_DISCONNECTED" in server.stdout, "the event")
    assert 0x15 in [packet[37] for _, packet in packets_in(folder / "server.pcap")]


def test_mistakes(start, verbena, run):
    start(*run, "--pcap=file", "--", "true").fails("only --link roce", status=2)
    start(verbena, "receive", f"{HERE}:1", "-oout", "--link=roce",
          "--device=system").fails("the soft device's", status=2)
