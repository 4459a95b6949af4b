"""The device under other people's tools. `./dev interop` has the long runs of UCX and MPI."""

import pytest

from harness import UNPRIVILEGED
from harness.stacks import UCX_PORT, UCX_TRANSPORTS, converse, totals_of

RDMA = ["-lrdmacm", "-libverbs"]
VALGRIND = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full"]


@pytest.fixture
def inside(new_host, run):
    """The words `verbena run`, for an ordinary user in a network of only loopback."""
    return [*new_host().prefix, *UNPRIVILEGED, *run]


def test_ucx_sends_its_bytes_through_the_device(start, inside):
    command = [*inside, "--require-use", "env", f"UCX_TLS={UCX_TRANSPORTS['rc_verbs']}",
               "ucx_perftest", "-t", "tag_lat", "-n", 100, "-w", 0, "-s", 50_000, "-E", "sleep"]
    for end in converse(start, command, UCX_PORT):
        assert totals_of(end).bytes >= 100 * 50_000
        assert "WARN" not in end.stdout


@pytest.mark.parametrize("reuse", ["", "u"])
@pytest.mark.parametrize("order", ["tTrR", "trTR", "trRT", "rtTR", "rtRT", "rRtT"])
def test_a_server_has_one_number_for_tcp_and_rdma(start, inside, build, order, reuse):
    program = build("device/stacks/both_ports.c", *RDMA)
    server = start(*inside, "--check", program, reuse + order)
    server.says("(?s)RDMA port 7471 does without TCP port 7471.*VERBENA_PORT_SHIFT.*listening")
    start(*inside, "--check", program, "rR").exits(1).says("another process has RDMA port 7471")
    start(*inside, "rdma_client", "-s", "127.0.0.1").exits()
    server.exits()


def test_two_ids_of_a_process_still_cannot_share_a_port(start, inside, build):
    program = build("device/stacks/both_ports.c", *RDMA)
    start(*inside, program, "tTrr").exits(1).says("rdma_create_ep: Address already in use")


@pytest.mark.parametrize("order", ["tTrR", "rRtT"])
def test_a_clash_on_the_tcp_link_is_explained(start, inside, build, order):
    command = [*inside, "--check", "--link=tcp", "env"]
    program = build("device/stacks/both_ports.c", *RDMA)
    start(*command, program, order).exits(1).says("EADDRINUSE.*port 7471.*VERBENA_PORT_SHIFT")
    start(*command, "VERBENA_PORT_SHIFT=1", program, order).says("listening")


def test_a_clash_with_another_process_is_explained(start, inside, build):
    program = build("device/stacks/both_ports.c", *RDMA)
    start(*inside, program, "rR").says("listening")
    start(*inside, "--check", program, "tT").exits(1).says("TCP port 7471.*VERBENA_PORT_SHIFT")


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_valgrind_sees_only_the_programs_bugs(start, inside, build, link):
    command = [*inside, "--link", link, *VALGRIND, build("device/stacks/correct_program.c", *RDMA)]
    assert start(*command, "processes").exits().stderr == ""
    start(*command, "uninitialised").exits(9).says("depends on uninitialised value")


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_thread_sanitizer_sees_only_the_programs_bugs(start, inside, build, link):
    program = build("device/stacks/correct_program.c", "-fsanitize=thread", *RDMA)
    command = [*inside, "--link", link, program]
    for mode in ["threads", "processes"]:
        assert start(*command, mode).exits().stderr == ""
    start(*command, "race").exits(66).says("global 'unguarded'")
