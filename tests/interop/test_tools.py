"""Unmodified RDMA programs under `verbena run`, as an unprivileged user."""

from dataclasses import dataclass

import pytest

from harness import TOOLS, UNPRIVILEGED

PATIENCE_S = 30


@dataclass
class Pair:
    """In both command lines, {A} is the server's address."""

    server: str
    client: str
    ready: int | str  # The port that the server listens on, or what it prints once it is ready.
    server_ends: bool = True


def same_plus_address(command, port):
    return Pair(command, command + " {A}", port)


def pingpong(program, options=""):
    return same_plus_address(f"{program} -g 1 -n 50 {options}", 18515)


def x_pair(kind):
    return Pair(f"rdma_xserver -p 7472 -c {kind}", f"rdma_xclient -s {{A}} -p 7472 -c {kind}", 7472)


FIO = "fio --name=s --ioengine=rdma --port=8998 --bs=64k --size=1m --iodepth=1 --thread"
PAIRS = {
    "rping": Pair("rping -s -a {A} -C 10 -V", "rping -c -a {A} -C 10 -V -v", 7174),
    "ucmatose": Pair("ucmatose -b {A}", "ucmatose -s {A}", 7471),
    "udaddy": Pair("udaddy -b {A}", "udaddy -s {A}", 7174),
    "mckey": Pair("stdbuf -oL mckey -m 239.1.1.1 -b {A}", "mckey -m 239.1.1.1 -b {A} -s",
                  "mckey: joined"),
    "rdma_client": Pair("rdma_server -s {A}", "rdma_client -s {A}", 7471),
    "rdma_xclient -c r": x_pair("r"),
    "rdma_xclient -c x": x_pair("x"),
    "rstream": Pair("rstream -b {A} -S 4096 -C 10 -I 2", "rstream -s {A} -S 4096 -C 10 -I 2", 7471),
    "cmtime": Pair("cmtime -b {A} -c 10", "cmtime -s {A} -c 10", 7471, server_ends=False),
    **{f"ibv_{kind}_pingpong": pingpong(f"ibv_{kind}_pingpong")
       for kind in ["rc", "uc", "ud", "xsrq"]},
    "ibv_rc_pingpong -e": pingpong("ibv_rc_pingpong", "-e"),
    "ibv_srq_pingpong": pingpong("ibv_srq_pingpong", "-q 4"),
    **{f"ib_{verb}_{measure} {setup}":
       same_plus_address(f"ib_{verb}_{measure} -F -n 20 {setup}", 18515)
       for verb in ["write", "read", "send", "atomic"]
       for measure in ["bw", "lat"]
       for setup in ["-x 1", "-R"]},
    "ib_send_bw -c XRC": same_plus_address("ib_send_bw -F -n 20 -x 1 -c XRC", 18515),
    "qperf -cm1": Pair("qperf", "qperf {A} -cm1 -t 1 rc_bw quit", 19765),
    "fi_pingpong":
        same_plus_address("fi_pingpong -p verbs -e msg -d verbena0 -I 10 -S 4096", 47592),
    "fio": Pair(FIO + " --rw=read", FIO + " --hostname={A} --verb=write --rw=write", 8998),
}
CMTIME = "cmtime -b {A} -C {A} -p 7400 -c 10"
NEWER_USAGE = {"cmtime": Pair(CMTIME + " -L", CMTIME, 7400)}
OF_OTHER_PROJECTS = ("ib_", "qperf", "fi")


@pytest.fixture
def converse(start, run):
    def run_pair(pair, address, server_side, client_side):
        """Each side is a Host and the options of `verbena run` there."""
        def begin(command, host, *options):
            return start(*host.prefix, *UNPRIVILEGED, *run, *options, "--",
                         *command.format(A=address).split())

        server = begin(pair.server, *server_side)
        if isinstance(pair.ready, int):
            server.listens(pair.ready)
        else:
            server.wait_until(lambda: pair.ready in server.stdout, pair.ready)
        try:
            begin(pair.client, *client_side).exits(patience=PATIENCE_S)
        finally:
            print("The server:", server)
        if pair.server_ends:
            server.exits(patience=PATIENCE_S)
    return run_pair


def test_ibv_devinfo(start, run):
    shown = start(*UNPRIVILEGED, *run, "--", "ibv_devinfo", "-v").exits().stdout
    assert all(fact in shown for fact in ["verbena0", "PORT_ACTIVE", "RoCE v2"]), shown


@pytest.mark.parametrize("link", ["auto", "tcp", "roce"])
@pytest.mark.parametrize("name", PAIRS)
def test_one_host(converse, two_hosts, name, link):
    side = (two_hosts[0], "--link", link)
    converse(PAIRS[name], "127.0.0.1", side, side)


@pytest.mark.parametrize("link", ["auto", "tcp"])
@pytest.mark.parametrize("name", [it for it in PAIRS if not it.startswith(OF_OTHER_PROJECTS)])
def test_the_newest_rdma_core(converse, new_host, current, monkeypatch, name, link):
    monkeypatch.setenv("PATH", f"{current}/bin", prepend=":")
    side = (new_host(), "--link", link)
    converse(NEWER_USAGE.get(name, PAIRS[name]), "127.0.0.1", side, side)


@pytest.mark.parametrize(
    "name", ["rping", "rdma_xclient -c x", "udaddy", "ib_write_bw -x 1", "ib_write_bw -R"])
def test_two_hosts(converse, two_hosts, name):
    by_hand = "-x 1" in name
    sides = [(host, "--address", host.address) if by_hand else (host,) for host in two_hosts]
    converse(PAIRS[name], two_hosts[0].address, *sides)


def test_a_batch_of_sends_that_outlasts_the_retry_time(start, verbena):
    """Emulation makes the copies slow enough."""
    tool = f"{verbena} run -- ib_send_bw -F -x 1 -s 4194304 -n 100"
    script = f"{tool} & until ss -ltn | grep -q :18515; do :; done; {tool} 127.0.0.1 && wait $!"
    start(TOOLS / "rxe-guest", "--", "sh", "-c", script).exits(patience=300)
