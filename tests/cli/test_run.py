"""`verbena run`, with Debian's own programs."""

import os
import shlex
import signal
import sys

import pytest

from harness import TOOLS, UNPRIVILEGED
from harness.fixtures import install
from harness.process import free_port
from harness.stacks import totals_of

DEVICE = "lib/verbena/libverbena-device.so"
DISCOVERY = "lib/verbena/libverbena-discovery.so"
# Run by a grandchild, as a script would run it.
HAS_DEVICE = ["sh", "-c", "grep -q libverbena-device /proc/self/maps; exit"]


def test_ends_as_the_command_does(start, run):
    start(*run, "--", "sh", "-c", "exit 42").exits(42)
    start(*run, "--", "sh", "-c", "kill $$").exits(-signal.SIGTERM)


def test_answers_as_a_shell_when_it_cannot_start_the_command(start, run, folder):
    (folder / "text").touch()
    start(*run, "--", "./absent").fails("cannot run './absent': No such file", status=127)
    start(*run, "--", "./text").fails("Permission denied", status=126)


@pytest.mark.parametrize("separator", [["--"], []])
def test_passes_every_word_as_it_is(start, run, separator):
    words = ["--help", "--link", "", "a b", "[a,b]", "--", "++", "demo"]
    echo = start(*run, "--link", "tcp", *separator, "printf", r"%s\n", *words).exits()
    assert echo.stdout.splitlines() == words and echo.stderr == ""


def test_hands_its_options_to_the_device(start, run):
    shown = start(*run, "--link=tcp", "--address", "[::1]", "printenv", "VERBENA_LINK",
                  "VERBENA_ADDRESS")
    assert shown.exits().stdout.split() == ["tcp", "::1"]


def test_keeps_an_existing_preload_and_adds_itself_once(start, verbena, sanitizer_runtime):
    existing = os.environ.get("VERBENA_SANITIZER_RUNTIME", "libm.so.6")
    shown = start(*sanitizer_runtime, "env", f"LD_PRELOAD={existing}", verbena, "run", verbena,
                  "run", "printenv", "LD_PRELOAD")
    assert shown.exits().stdout.strip().split(":") == [
        existing, *(str(verbena.parents[1] / library) for library in [DEVICE, DISCOVERY])]


def test_sets_what_stacks_need_unless_the_user_has(start, run):
    shown = start("env", "UCX_FENCE_MODE=strong", *run, "printenv", "UCX_FENCE_MODE",
                  "OMPI_MCA_btl")
    assert shown.exits().stdout.split() == ["strong", "^ofi,openib,uct"]


def test_require_use_fails_a_run_that_only_looks_for_the_device(start, run):
    looks = "cat /sys/class/infiniband/verbena0/ports/1/gids/1; ls /dev/infiniband"
    unused = start(*run, "--require-use", "sh", "-c", looks).fails("no process opened the device")
    assert totals_of(unused) == (0, 0, 0, 0)
    start(*run, "--require-use", "sh", "-c", "exit 42").exits(42)
    assert totals_of(start(*run, "--check", "true").exits()).processes == 0


def test_totals_span_processes_users_and_inner_runs(start, run, verbena, folder):
    script = (f"ibv_devinfo && {shlex.join(UNPRIVILEGED)} ibv_devinfo && "
              f"{verbena} run --check ibv_devinfo")
    used = start("env", f"TMPDIR={folder}", *run, "--require-use", "sh", "-c", script).exits()
    assert totals_of(used) == (3, 0, 0, 0)
    assert "sent nothing" in used.stderr and not list(folder.iterdir())


def test_totals_count_what_a_killed_process_did(start, run):
    port = free_port()
    rping = ["rping", "-a", "127.0.0.1", "-p", port, "-S", 100]
    server = start(*run, "--require-use", *rping, "-s", "-P")
    server.listens(port)
    # In each round the client sends two messages, and the server also reads and writes the data.
    assert totals_of(start(*run, "--check", *rping, "-c", "-C", 5).exits())[:2] == (1, 1)
    server.signal(signal.SIGTERM)
    totals = totals_of(server.exits(-signal.SIGTERM))
    assert totals.operations in (19, 20) and totals.bytes >= 5 * 200


def test_a_fault_can_name_a_script(start, run, folder):
    (folder / "probe.py").write_text("""if True:
        import ctypes
        verbs, pointer = ctypes.CDLL("libibverbs.so.1"), ctypes.c_void_p
        verbs.ibv_get_device_list.restype = ctypes.POINTER(pointer)
        verbs.ibv_open_device.restype = verbs.ibv_alloc_pd.restype = pointer
        context = verbs.ibv_open_device(pointer(verbs.ibv_get_device_list(None)[0]))
        verbs.ibv_reg_mr(pointer(verbs.ibv_alloc_pd(pointer(context))), None, None, 0)""")
    for name, outcome in [("probe.py", "fires"), ("other.py", "never fired")]:
        start(*run, f"--fault=reg-fail,process={name}", sys.executable, "-B",
              folder / "probe.py").exits().says(outcome)


def test_only_require_use_needs_a_place_for_its_totals(start, run):
    start("env", "TMPDIR=/absent", *run, "--check", "true").exits().says("no totals.*set TMPDIR")
    start("env", "TMPDIR=/absent", *run, "--require-use", "true").fails("set TMPDIR")


@pytest.mark.parametrize("name", ["two words", "a:b", "$ORIGIN"])
def test_from_a_path_that_the_loader_would_misread(start, sanitizer_runtime, folder, name):
    command = start(*sanitizer_runtime, install(folder / name), "run", *HAS_DEVICE)
    assert command.exits().stderr == ""


def test_the_command_becomes_a_user_who_cannot_enter_the_tree(start, sanitizer_runtime, folder):
    (folder / "private").mkdir(0o700)
    verbena = install(folder / "private" / "build")
    command = start(*sanitizer_runtime, verbena, "run", *UNPRIVILEGED, *HAS_DEVICE)
    assert command.exits().stderr == ""


def test_without_its_device_nothing_is_run(start, folder):
    verbena = install(folder / "tree")
    device = folder / "tree" / DEVICE
    device.chmod(0)
    start(*UNPRIVILEGED, verbena, "run", "true").fails("cannot read .*Permission denied")
    device.unlink()
    start(verbena, "run", "true").fails("VERBENA_DEVICE_LIBRARY")


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_rping_validates_its_data(start, run, link):
    port = free_port()
    rping = [*UNPRIVILEGED, *run, "--link", link, "--", "rping", "-a", "127.0.0.1", "-p", port,
             "-C", 10, "-V"]
    server = start(*rping, "-s")
    server.listens(port)
    assert start(*rping, "-c", "-v").exits().stdout.count("ping data") == 10
    server.exits()


def test_the_engine_does_not_take_the_preload_for_an_adapter(start, run, verbena):
    start(*run, verbena, "demo", "--size=8M", "--device=system").fails("soft device is preloaded")


def test_stock_qemu_migrates_a_guest(start, run):
    migration = start(TOOLS / "qemu-migrate", "--wrap", shlex.join(map(str, [*run, "--"])),
                      f"--uri=rdma:127.0.0.1:{free_port()}", "--size=16", "--pad", "--timeout=50")
    assert migration.exits().json["verified"]
