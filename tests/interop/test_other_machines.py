"""Guests of other architectures are saved and restored, or refused while QEMU still has them."""

import contextlib
import random
import subprocess
import time

import pytest

from harness import MIB, TOOLS
from harness.process import free_port, output_of, wait_until
from harness.qemu import save_by_qemu
from qemu_vm import Vm

# For each: the emulator, its options, an address in its RAM, and the size of its pages.
SAVED = {
    "aarch64 virt": ("aarch64", "-machine virt -cpu cortex-a57", 0x4100_0000, 4096),
    "riscv64 virt": ("riscv64", "-machine virt -bios none", 0x8100_0000, 4096),
    "arm versatilepb": ("arm", "-machine versatilepb -audiodev none,id=a", 0x100_0000, 1024),
    "sparc64 sun4u": ("sparc64", "-machine sun4u", 0x100_0000, 8192),
}
REFUSED = {"ppc64": "-machine pseries -m 512", "s390x": "-machine s390-ccw-virtio"}


def command_for(emulator):
    if emulator != "sparc64":
        return [f"qemu-system-{emulator}"]
    # 7.2 crashes in any migration of a guest with 8 KiB pages.
    unstable = [TOOLS / "unstable", "qemu-system-sparc"]
    return [*unstable, "qemu-system-sparc64", "-L",
            output_of(*unstable, "--root").strip() + "/usr/share/qemu"]


@pytest.fixture
def emulate(run, folder):
    """Starts a paused QEMU with no guest program."""
    with contextlib.ExitStack() as running:
        def launch(name, emulator, options, *extra):
            stem = folder / name
            process = running.enter_context(subprocess.Popen([
                *run, "--", *command_for(emulator), "-m", "128", *options.split(), "-S",
                "-nodefaults", "-display", "none", "-qmp", f"unix:{stem}.qmp,server=on,wait=off",
                "-chardev", f"socket,id=serial,path={stem}.serial,server=on,wait=off", *extra],
                stdin=subprocess.DEVNULL))
            running.callback(process.kill)
            return Vm(process, stem, time.monotonic() + 120)
        yield launch


@pytest.mark.parametrize("restore", ["qemu", "rdma", "unix", "lazily"])
@pytest.mark.parametrize("machine", SAVED)
def test_memory_comes_back(emulate, receive, start, verbena, folder, machine, restore):
    emulator, options, address, page_size = SAVED[machine]
    noise = random.Random(1)
    data = b"".join(noise.choice([bytes(1024), noise.randbytes(1024)]) for _ in range(1024))
    (folder / "data").write_bytes(data)
    source = emulate("source", emulator, options, "-device",
                     f"loader,file={folder}/data,addr={address},force-raw=on")
    receiver = receive("guest.state")
    save_by_qemu(source, receiver.address)
    receiver.exits()
    assert start(verbena, "inspect", "--json", "guest.state").exits().json["page_size"] == page_size

    target = emulate("target", emulator, options, "-incoming", "defer")
    uri = {"qemu": f"exec:cat {folder}/guest.state",
           "rdma": f"rdma:127.0.0.1:{free_port()}"}.get(restore, f"unix:{folder}/in")
    target.configure(["postcopy-ram"] * (restore == "lazily" and page_size == 4096))
    target.qmp("migrate-incoming", {"uri": uri})
    send = [verbena, "send", "--qemu", "guest.state", uri]
    if restore == "lazily" and page_size != 4096:
        start(*send, "--mode=postcopy").fails("restore it by precopy")
        start(*send).exits()
    elif restore != "qemu":
        start(*send, *["--mode=postcopy"] * (restore == "lazily")).exits()
    assert target.wait_for_migration()["status"] == "completed"
    target.qmp("pmemsave", {"val": address, "size": MIB, "filename": f"{folder}/back"})
    assert (folder / "back").read_bytes() == data


@pytest.mark.parametrize("emulator", REFUSED)
def test_refused_in_time_with_advice_that_works(emulate, receive, start, verbena, folder, emulator):
    source, receiver = emulate("source", emulator, REFUSED[emulator]), receive("guest.state")
    source.configure([])
    source.qmp("migrate", {"uri": receiver.address})
    receiver.fails("only QEMU can read.*exec:cat >FILE.*verbena tunnel")
    assert source.wait_for_migration()["status"] == "failed"
    assert not (folder / "guest.state").exists()

    save_by_qemu(source, f"exec:cat >{folder}/part && mv {folder}/part {folder}/own")
    wait_until((folder / "own").exists, "the file")
    start(verbena, "inspect", "own").fails("only QEMU can read")
    target = emulate("target", emulator, REFUSED[emulator], "-incoming", f"exec:cat {folder}/own")
    assert target.wait_for_migration()["status"] == "completed"


def test_a_page_size_that_cannot_be_known_is_refused(emulate, receive, folder):
    emulator, options, *_ = SAVED["arm versatilepb"]
    source = emulate("source", emulator, options, "-machine", "suppress-vmdesc=on")
    receiver = receive("guest.state")
    source.configure([])
    source.qmp("migrate", {"uri": receiver.address})
    receiver.fails("suppress-vmdesc=off")
    assert not (folder / "guest.state").exists()
