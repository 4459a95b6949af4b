"""The device as a guest in other programs: what it exports, needs and says."""

import re

import pytest

from harness import BUILD
from harness.process import exports_of, output_of

DEVICE = BUILD / "lib" / "verbena" / "libverbena-device.so"


def public_exports_of(soname):
    path = re.search(rf"{soname} .*=> (.*)", output_of("/sbin/ldconfig", "-p"))[1]
    return {name for name in exports_of(path) if "@@" in name and "PRIVATE" not in name}


def test_it_exports_the_real_libraries_symbols_and_no_others():
    real = public_exports_of("libibverbs.so.1") | {
        name for name in public_exports_of("librdmacm.so.1") if name.startswith("rdma_")}
    # `./dev interop` compares the later versions with the library that has them.
    later = re.compile(r"(_?ibv_\w+@@IBVERBS_1.1[5-8]|rdma_\w+@@RDMACM_1.4)$")
    assert {name for name in exports_of(DEVICE) if not later.match(name)} == {
        name for name in real if not later.match(name)} | {"ibv_query_gid_type"}


def test_it_needs_only_glibc(sanitizer_runtime):
    needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z_+]+)", output_of("readelf", "-d", DEVICE)))
    instrumentation = {"asan", "tsan", "ubsan", "stdc++", "gcc_s"} if sanitizer_runtime else set()
    assert needed - instrumentation <= {"c", "m", "ld"}


@pytest.mark.parametrize("name, value", [
    ("VERBENA_DISCOVERY", "0"),
    ("VERBENA_LINK", "shm"), ("VERBENA_DIRECT_COPY", "0"), ("VERBENA_PORT_SHIFT", "-1"),
    ("VERBENA_PORT_SHIFT", "65536"), ("VERBENA_CONNECT_TIMEOUT", "5s"),
    ("VERBENA_ADDRESS", "localhost"), ("VERBENA_ADDRESS", "203.0.113.7")])
def test_a_bad_setting_is_named(start, run, new_host, name, value):
    failed = start(*new_host().prefix, *run, "--", "env", f"{name}={value}",
                   "rping", "-s", "-a", "127.0.0.1").exits(255)
    assert f"verbena0: {name} must be" in failed.stderr
    assert "verbena0" not in failed.stdout


def test_the_port_shift_moves_the_tcp_port(start, run, new_host):
    shifted = [*new_host().prefix, *run, "--link", "tcp", "--", "env", "VERBENA_PORT_SHIFT=100"]
    server = start(*shifted, "rping", "-s", "-a", "127.0.0.1", "-p", 7000, "-C", 2)
    server.listens(7100)
    start(*shifted, "rping", "-c", "-a", "127.0.0.1", "-p", 7000, "-C", 2, "-V").exits()
    server.exits()


def test_a_cut_link_ends_the_connection(start, run, two_hosts):
    near, far = two_hosts
    server = start(*far.prefix, *run, "--", "rping", "-s", "-a", far.address)
    server.listens(7174)
    client = start(*near.prefix, *run, "--", "rping", "-c", "-v", "-a", far.address)
    client.wait_until(lambda: "ping data" in client.stdout, "the first ping")
    near.do("ip", "link", "set", "wire", "down")
    # With a request under way, rping may leave on its failure before it shows the event.
    for end in client, server:
        end.says("DISCONNECT EVENT|cq completion failed status 12")


def test_a_burst_still_leaves_when_its_process_exits(start, run, build, new_host):
    program, host = build("device/verbs/last_burst.c", "-lrdmacm", "-libverbs"), new_host()
    for _ in range(5):
        assert start(*host.prefix, *run, "--", program).exits().stdout == "200\n"
