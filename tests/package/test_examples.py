"""The examples, built against an installation as a user would build them."""

import contextlib
import itertools
import platform
import re
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from harness.manual import cmake_project
from harness.process import PATIENCE_S, free_port, wait_until


def build(source, folder, prefix):
    subprocess.run(["cmake", "-GNinja", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}",
                    "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def examples(prefix):
    with tempfile.TemporaryDirectory() as folder:
        yield build(prefix / "share" / "doc" / "verbena" / "examples", Path(folder), prefix)


@pytest.fixture
def move(start):
    """Runs both ends of a program, and returns what they print."""
    def run_both(program):
        port = free_port()
        receiver = start(program, "receive", f"127.0.0.1:{port}")
        receiver.listens(port)
        return start(program, "send", f"127.0.0.1:{port}").exits().stdout, receiver.exits().stdout
    return run_both


def test_find_package(move, prefix, folder, userfaultfd):
    built = build(cmake_project(folder / "project", "find_package"), folder / "build", prefix)
    assert "add up" in move(built / "move")[1]


def test_find_package_from_c(move, prefix, folder):
    source = prefix / "share/doc/verbena/examples/move.c"
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(move LANGUAGES C)
        find_package(verbena 0.1 REQUIRED)
        add_executable(move {source})
        target_link_libraries(move PRIVATE verbena::c)""")
    assert "a greeting" in move(build(folder, folder / "build", prefix) / "move")[1]


def test_pkg_config_from_c(start, move, prefix, folder):
    start("env", f"PKG_CONFIG_PATH={prefix}/lib/pkgconfig", "sh", "-ec",
          'cc "$0" $(pkg-config --cflags --libs verbena) -o move_c',
          prefix / "share/doc/verbena/examples/move.c").exits()
    assert move(folder / "move_c")[1] == "received a greeting from the other process\n"


def test_a_kvm_guest_runs_on(start, move, examples):
    if platform.machine() != "x86_64":
        pytest.skip("the kernel offers no KVM for an x86 guest here")
    probe = start(examples / "kvm_monitor", "send", "nowhere").exits(1)
    if "/dev/kvm" in probe.stderr:
        pytest.skip(f"the kernel offers no KVM here: {probe.stderr.strip()}")
    probe.says("the guest ran on here")
    left, arrived = (re.findall(r"\d+", line) for line in move(examples / "kvm_monitor"))
    assert int(left[0]) > 0
    assert list(map(int, arrived)) == [int(left[0]), int(left[0]) + 1000]


def test_xrc(start, prefix, examples):
    xrc, port = [prefix / "bin" / "verbena", "run", "--check", "--", examples / "xrc"], free_port()
    server = start(*xrc, "server", "127.0.0.1", port)
    server.listens(port)
    client = start(*xrc, "client", "127.0.0.1", port).exits()
    assert client.stderr == "verbena0: totals: 1 process, 1 queue pair, 1 operation, 15 bytes\n"
    assert server.exits().stdout == "received: hello over XRC\n"


class Client:
    def __init__(self, port):
        self.port, self.stream = port, None

    def try_asking(self, line):
        with contextlib.suppress(OSError):
            if not self.stream:
                with socket.create_connection(("127.0.0.1", self.port), PATIENCE_S) as connection:
                    self.stream = connection.makefile("rwb", buffering=0)
            self.stream.write(f"{line}\n".encode())
            if answer := self.stream.readline():
                return answer.decode().strip()
        self.stream = None

    def ask(self, line):
        return wait_until(lambda: self.try_asking(line), f"an answer to {line}")


def test_a_key_value_server_loses_no_acknowledged_write(start, examples):
    port, acknowledged, is_done = free_port(), {}, threading.Event()
    server = start(examples / "kv_server", "serve", port)
    server.says("serving")

    def keep_writing(client=Client(port)):
        for number in itertools.takewhile(lambda _: not is_done.is_set(), itertools.count()):
            if client.ask(f"SET key{number % 20000} {number}") == "OK":
                acknowledged[f"key{number % 20000}"] = number

    def await_writes():
        before = max(list(acknowledged.values()), default=0)
        wait_until(lambda: max(list(acknowledged.values()), default=0) > before + 1000, "writes")

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        assert Client(port).ask("MOVE nowhere") == "OK"
        server.says("staying here")
        for _ in range(3):
            await_writes()
            successor = start(examples / "kv_server", "await", "127.0.0.1:0")
            address = successor.says(r"waiting at (\S+)\n")[1]
            assert Client(port).ask(f"MOVE {address}") == "OK"
            server.exits().says("moved")
            server = successor
        await_writes()
    finally:
        is_done.set()
        writer.join()
    reader = Client(port)
    assert {key: int(reader.ask(f"GET {key}")) for key in acknowledged} == acknowledged
