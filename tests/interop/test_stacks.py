"""UCX, MPI, libfabric, tgt, Gloo and the newest rdma-core under `verbena run`.

Everything runs as an ordinary user, in a network with only loopback. The current releases come
from conda-forge, by way of micromamba.
"""

import re
import sys
from pathlib import Path

import pytest

from harness import BUILD, UNPRIVILEGED
from harness.process import exports_of, output_of
from harness.stacks import UCX_PORT, UCX_TRANSPORTS, converse, totals_of

DEBIAN = Path("/usr")


@pytest.fixture(params=["auto", "tcp"])
def link(request):
    return request.param


@pytest.fixture
def inside(new_host, run, link, folder):
    return [*new_host().prefix, *UNPRIVILEGED, "env", f"HOME={folder}", *run, "--require-use",
            "--link", link]


@pytest.fixture(params=["debian", "current"])
def ucx(request, note):
    prefix = DEBIAN if request.param == "debian" else request.getfixturevalue("current")
    note("UCX " + re.search(r"\d+\.\d+\.\d+", output_of(prefix / "bin/ucx_info", "-v"))[0])
    return prefix


TWO_SIDED_TESTS = ["tag_lat", "tag_bw", "stream_lat", "stream_bw", "ucp_am_lat", "ucp_am_bw"]
ATOMIC_TESTS = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"]
UCX_TESTS = [*TWO_SIDED_TESTS, "ucp_put_lat", "ucp_put_bw", "ucp_get", *ATOMIC_TESTS]


@pytest.mark.parametrize("manner", ["", "-E sleep", "-T 2 -M multi"])
@pytest.mark.parametrize("transport", UCX_TRANSPORTS)
def test_ucx_perftest(start, inside, ucx, transport, manner):
    for test in UCX_TESTS:
        options = manner.split()
        # The target of a one-sided test would sleep forever, as docs/recipes.md explains.
        if manner == "-E sleep" and test not in TWO_SIDED_TESTS:
            if transport == "ud_verbs" or test in ATOMIC_TESTS:
                continue
            options.append("-o")
        size = 8 if test in ATOMIC_TESTS else 100_000 if test.endswith(("bw", "get")) else 100
        command = [*inside, "env", f"UCX_TLS={UCX_TRANSPORTS[transport]}", ucx / "bin/ucx_perftest",
                   "-t", test, "-s", size, "-n", 100, "-w", 10, "-f", *options]
        ends = converse(start, command, UCX_PORT)
        assert sum(totals_of(end).bytes for end in ends) >= 100 * size, test


@pytest.mark.parametrize("transport, tests", [
    ("rc_verbs", "am_lat am_bw put_lat put_bw get add_lat fadd cswap"),
    ("ud_verbs", "am_lat am_bw")], ids=["rc_verbs", "ud_verbs"])
def test_ucx_perftest_on_a_bare_transport(start, inside, ucx, transport, tests):
    for test in tests.split():
        command = [*inside, ucx / "bin/ucx_perftest", "-t", test, "-x", transport, "-d",
                   "verbena0:1", "-n", 100, "-w", 10, "-f",
                   *(["-D", "zcopy", "-s", 4096] * (test == "get"))]
        assert totals_of(converse(start, command, UCX_PORT)[1]).operations >= 100, test


OPEN_MPI = ["--oversubscribe", "--mca", "pml", "ucx", "--mca", "osc", "ucx"]


@pytest.mark.parametrize("ranks", [4, 12])
@pytest.mark.parametrize("name", ["debian", "openmpi", "mpich"])
def test_mpi(start, inside, build, conda, note, name, ranks):
    source = "device/stacks/mpi_checks.c"
    if name == "debian":
        program, launcher = build(source, compiler="mpicc.openmpi"), ["mpirun.openmpi", *OPEN_MPI]
    else:
        prefix = conda(name)
        program = build(source, f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi",
                        f"-Wl,-rpath,{prefix}/lib")
        options = OPEN_MPI if name == "openmpi" else ["-genv", "MPIR_CVAR_NOLOCAL", "1"]
        launcher = [prefix / "bin/mpiexec", *options]
    job = start(*inside, "env", "UCX_TLS=rc_verbs,ud_verbs,self", *launcher, "-n", ranks, program)
    ring = re.search(rf"{ranks} ranks are right; .* (\d+) bytes", job.exits(patience=300).stdout)
    totals = totals_of(job)
    version = re.search(r"\d+\.\d+\.\d+", output_of(launcher[0], "--version"))[0]
    note(f"{version}; {totals.bytes} bytes in {totals.operations} operations")
    assert totals.processes == ranks and totals.bytes >= int(ring[1])


def test_an_mpi_job_that_avoids_the_device_fails(start, inside, build):
    program = build("device/stacks/mpi_checks.c", compiler="mpicc.openmpi")
    job = start(*inside, "mpirun.openmpi", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "osc",
                "pt2pt", "--mca", "btl", "self,vader", "-n", 2, program)
    assert "2 ranks are right" in job.fails("no process opened the device").stdout


def test_a_fault_hits_one_rank(start, inside, build):
    job = start(*inside, "--fault=delay=1ms,nth=1,rank=2", "env", "UCX_TLS=rc_verbs,ud_verbs,self",
                "mpirun.openmpi", *OPEN_MPI, "-n", 4,
                build("device/stacks/mpi_checks.c", compiler="mpicc.openmpi"))
    assert re.findall(r"fires .*, in mpi_checks\[\d+\] rank (\d+)", job.exits().stderr) == ["2"]


FABRIC_ENDPOINTS = {
    "msg": "fi_pingpong -p verbs -e msg",
    "rdm": "fi_pingpong -p verbs -e rdm",
    "dgram": "fi_pingpong -p verbs -e dgram",
    "xrc": "FI_OFI_RXM_USE_SRX=1 FI_VERBS_PREFER_XRC=1 fi_pingpong -p verbs -e rdm -d verbena0-xrc",
}


@pytest.mark.parametrize("endpoint", FABRIC_ENDPOINTS)
def test_fi_pingpong(start, inside, endpoint):
    command = [*inside, "env", *FABRIC_ENDPOINTS[endpoint].split(), "-c", "-I", 10]
    for end in converse(start, command, 47592):
        assert totals_of(end).bytes > 10 * 1024


def test_the_device_defines_all_that_the_newest_rdma_core_does(current, note):
    verbs = (current / "lib/libibverbs.so.1").resolve()
    note(verbs.name)
    real = {name for name in exports_of(verbs) if "@@" in name and "PRIVATE" not in name}
    real |= {name for name in exports_of(current / "lib/librdmacm.so.1")
             if name.startswith("rdma_")}
    assert exports_of(BUILD / "lib/verbena/libverbena-device.so") == real | {"ibv_query_gid_type"}


def test_the_newest_ibv_devinfo(start, inside, current):
    shown = start(*inside, current / "bin/ibv_devinfo", "-v").exits().stdout
    assert re.search(r"effective_speed:\s+100", shown) and "::ffff:127.0.0.1, RoCE v2" in shown


def test_a_call_that_only_the_newest_library_has_fails_cleanly(start, inside, current):
    """Asked of that library itself, the calls go the way of any that the device does not know."""
    script = f"""if True:
        import ctypes, errno, os
        pointer = ctypes.c_void_p
        device = ctypes.CDLL("libibverbs.so.1")
        device.ibv_get_device_list.restype = ctypes.POINTER(pointer)
        device.ibv_open_device.restype = pointer
        context = pointer(device.ibv_open_device(pointer(device.ibv_get_device_list(None)[0])))
        os.symlink("{current}/lib/libibverbs.so.1", "real.so")
        real = ctypes.CDLL("./real.so", use_errno=True)
        real.ibv_create_comp_cntr.restype = pointer
        space = ctypes.create_string_buffer(256)
        assert real.ibv_create_comp_cntr(context, space) is None
        assert ctypes.get_errno() == errno.EOPNOTSUPP
        assert real.ibv_query_port_speed(context, 1, space) == errno.EOPNOTSUPP"""
    start(*inside, sys.executable, "-c", script).exits()


def test_a_program_that_is_linked_to_libmlx5_starts(start, run, build):
    loader = build("device/discovery/loader.c", "-Wl,--no-as-needed", "-lmlx5", "-lefa")
    assert start(*UNPRIVILEGED, *run, loader, "libibverbs.so").exits().stdout == "verbena0\n"


@pytest.mark.parametrize("link", ["auto"])
def test_tgtd_offers_iser_on_its_default_port(start, inside, folder):
    command = [*inside, "--check", "env", f"TGT_IPC_SOCKET={folder}/control"]
    target = start(*command, "/usr/sbin/tgtd", "--foreground")
    target.wait_until(lambda: (folder / "control.0").exists(), "its control socket")
    drivers = start(*[word for word in command if word != "--require-use"], "/usr/sbin/tgtadm",
                    "--mode=system", "--op=show").exits().stdout
    assert "iscsi: ready" in drivers and "iser: ready" in drivers
    # No initiator runs without the kernel's RDMA stack, but any client shows that it accepts.
    client = start(*inside, "stdbuf", "-oL", "rping", "-c", "-d", "-a", "127.0.0.1", "-p", 3260)
    client.wait_until(lambda: "EVENT_ESTABLISHED" in client.stdout, "a connection")


def test_gloo(start, inside, build, folder):
    program = build("device/stacks/gloo_allreduce.cpp", "-std=c++20", "-lgloo", compiler="c++")
    for attempt in range(10):
        (store := folder / f"store{attempt}").mkdir()
        store.chmod(0o777)
        for rank in [start(*inside, program, rank, 4, store) for rank in range(4)]:
            assert totals_of(rank.exits()).bytes >= 3 * 400_000
