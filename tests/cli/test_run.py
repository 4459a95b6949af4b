"""`verbena run`, with Debian's own programs."""

import os
import shlex
import signal

import pytest

from harness import TOOLS, UNPRIVILEGED
from harness.fixtures import install
from harness.process import free_port

DEVICE = "lib/verbena/libverbena-device.so"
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
    assert shown.exits().stdout == f"{existing}:{verbena.parents[1] / DEVICE}\n"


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


def test_stock_qemu_migrates_a_guest(start, run):
    migration = start(TOOLS / "qemu-migrate", "--wrap", shlex.join(map(str, [*run, "--"])),
                      f"--uri=rdma:127.0.0.1:{free_port()}", "--size=16", "--pad", "--timeout=50")
    assert migration.exits().json["verified"]
