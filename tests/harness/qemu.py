"""Stock QEMUs on the device, with the self-checking guest."""

import contextlib
import shlex
import time

import pytest

from harness import KIB, TOOLS
from harness.process import free_port
from qemu_vm import Machine, assemble_guest

QEMUS = {"7.2": "qemu-system-x86_64", "10": str(TOOLS / "qemu10")}
EVERY_QEMU = QEMUS | {"11": str(TOOLS / "qemu-latest")}


def save_by_qemu(vm, uri, capabilities=(), parameters=None):
    vm.configure(capabilities, {"downtime-limit": 2000} | (parameters or {}))
    vm.qmp("migrate", {"uri": uri})
    assert vm.wait_for_migration(max_passes=10 ** 6)["status"] == "completed"


@pytest.fixture
def launch(run, folder):
    """Starts a paused QEMU. It lives until the end of the test."""
    guest = assemble_guest(folder, hot_mib=4)
    with contextlib.ExitStack() as running:
        def launch_qemu(name, *extra, version="7.2", size_mib=32, kernel=guest):
            # The odd 8 KiB keep 7.2's emulator from losing writes.
            machine = Machine([*map(str, run), "--", EVERY_QEMU[version]], folder,
                              size_mib * 1024 + 8, kernel, time.monotonic() + 300)
            return running.enter_context(machine.launch(name, *map(str, extra)))
        yield launch_qemu


@pytest.fixture
def source(launch):
    vm = launch("source")
    vm.boot()
    return vm


@pytest.fixture
def saved(source, receive, folder):
    receiver = receive("guest.state")
    source.configure([], {"downtime-limit": 2000})
    source.qmp("migrate", {"uri": receiver.address})
    receiver.exits()
    return folder / "guest.state"


@pytest.fixture
def incoming(launch, folder):
    """Starts a QEMU that waits on the device or a socket, and returns it with its `address` set."""
    def start_listening(*extra, capabilities=(), over="rdma", **options):
        target = launch("target", "-incoming", "defer", *extra, **options)
        target.address = f"rdma:127.0.0.1:{free_port()}" if over == "rdma" else f"unix:{folder}/in"
        target.configure(capabilities)
        target.qmp("migrate-incoming", {"uri": target.address})
        target.qmp("cont")
        return target
    return start_listening


@pytest.fixture
def spinning(launch, incoming, receive, folder):
    """Saves a guest that spins with interrupts off, and returns a QEMU that waits for it."""
    def save_and_listen(mode, *extra, saver="7.2", version="7.2", over="rdma"):
        cli, jump_to_itself = b"\xfa", b"\xeb\xfe"
        reset_vector = (cli + jump_to_itself).ljust(16, b"\0")
        (folder / "bios").write_bytes(reset_vector.rjust(64 * KIB, b"\0"))
        machine = ["-bios", folder / "bios", *extra]
        source, receiver = launch("source", *machine, version=saver), receive("spin.state")
        source.qmp("cont")
        source.configure([])
        source.qmp("migrate", {"uri": receiver.address})
        receiver.exits()
        same_type = ["-machine", "pc-i440fx-7.2"] * (saver == "7.2")
        return incoming(*machine, *same_type, version=version, over=over,
                        capabilities=["postcopy-ram"] * (mode == "postcopy"))
    return save_and_listen


@pytest.fixture
def qemu_tool(start, run, verbena):
    """Runs qemu-migrate or qemu-round-trip on the device, and returns its verified result."""
    def run_tool(tool, version, *options, run_options=()):
        start(EVERY_QEMU[version], "--version").exits(patience=600)  # The first call may fetch it.
        wrapper = shlex.join(map(str, [*run, *run_options, "--"]))
        own = [f"--verbena={verbena}"] if tool == "qemu-round-trip" else []
        result = start(TOOLS / tool, f"--qemu={EVERY_QEMU[version]}", f"--wrap={wrapper}", *own,
                       "--pad", f"--uri=rdma:127.0.0.1:{free_port()}", "--timeout=180",
                       *options).exits(patience=200).json
        assert result["verified"]
        return result
    return run_tool
