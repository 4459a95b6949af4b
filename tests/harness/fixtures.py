"""The fixtures of every test that runs whole programs."""

import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import BUILD, ROOT, kernel
from harness.process import Process


def install(prefix):
    """Copies the product to `prefix`, and returns the command's path."""
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(BUILD / "bin" / "verbena", prefix / "bin")
    shutil.copytree(BUILD / "lib" / "verbena", prefix / "lib" / "verbena", symlinks=True)
    for path in [prefix, *prefix.rglob("*")]:
        path.chmod(0o755)
    return prefix / "bin" / "verbena"


@pytest.fixture(scope="session")
def verbena():
    """The command, where any user can run it: the build tree may be private."""
    with tempfile.TemporaryDirectory() as prefix:
        yield install(Path(prefix))


@pytest.fixture
def folder():
    """An empty folder that any user can write to."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


@pytest.fixture
def start(folder):
    """Starts a command in `folder`. What still runs at the end of the test is killed."""
    processes = []

    def start_process(*command, **options):
        processes.append(Process(command, cwd=folder, **options))
        return processes[-1]

    yield start_process
    for process in reversed(processes):
        process.close()


@pytest.fixture(scope="session")
def sanitizer_runtime():
    """A prefix without which a stock program cannot load a sanitized device."""
    runtime = os.environ.get("VERBENA_SANITIZER_RUNTIME")
    return ["env", f"LD_PRELOAD={runtime}", "ASAN_OPTIONS=detect_leaks=0"] if runtime else []


@pytest.fixture
def run(verbena, sanitizer_runtime):
    """The words `verbena run`, ready for a stock program."""
    return [*sanitizer_runtime, verbena, "run"]


@pytest.fixture
def build(start, folder):
    """Compiles a file of tests/ into `folder` as a user would, and returns the result's path."""
    def compile_file(source, *options, compiler="cc", name=None):
        output = folder / (name or Path(source).stem)
        start(compiler, "-O1", "-g", "-pthread", ROOT / "tests" / source, "-o", output,
              *options).exits(patience=300)
        return output

    return compile_file


@pytest.fixture
def receive(start, verbena):
    """Starts `verbena receive`, and returns it once it listens, with its `address` set."""
    def start_receiver(output, *options, host="127.0.0.1", prefix=()):
        receiver = start(*prefix, verbena, "receive", f"rdma:{host}:0", "-o", output, *options)
        receiver.address = receiver.says(r"Listening on (\S+)\n")[1]
        return receiver
    return start_receiver


@dataclass
class Host:
    """A network and mount namespace."""

    pid: int
    prefix: list  # Runs a command in there.
    address: str = "127.0.0.1"

    def do(self, *command):
        subprocess.run([*self.prefix, *map(str, command)], check=True)

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")


@pytest.fixture
def new_host(start, folder):
    """Makes a Host with only loopback. One made `beside` another can be wired to it."""
    is_root = os.geteuid() == 0

    def make(beside=None):
        become_root = [] if is_root or beside else ["--map-root-user"]
        unshare = [*(beside.prefix if beside else []), "unshare", *become_root, "--net", "--mount"]
        if subprocess.run([*unshare, "true"], stderr=subprocess.DEVNULL).returncode != 0:
            pytest.skip("the kernel does not let this user make network and mount namespaces")
        holder = start(*unshare, "sh", "-c", "ip link set lo up && echo ready >&2 && exec cat")
        holder.says("ready")
        as_user = [] if is_root else ["--user", "--preserve-credentials"]
        return Host(holder.pid, ["nsenter", f"--target={holder.pid}", *as_user, "--net", "--mount",
                                 f"--wdns={folder}"])
    return make


@pytest.fixture
def two_hosts(new_host):
    """Two Hosts on one wire, whose end in each is the interface `wire`."""
    first = new_host()
    second = new_host(beside=first)
    first.do("ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second.pid)
    for number, host in enumerate((first, second), start=1):
        host.address = f"10.77.0.{number}"
        host.do("ip", "address", "add", f"{host.address}/24", "dev", "wire")
        host.do("ip", "link", "set", "wire", "up")
    return first, second


@pytest.fixture(scope="session")
def prefix():
    """An installation, which has been moved since."""
    with tempfile.TemporaryDirectory() as name:
        subprocess.run(["cmake", "--install", BUILD, "--prefix", f"{name}/first"], check=True,
                       stdout=subprocess.DEVNULL)
        yield Path(name, "first").rename(Path(name, "second"))


@pytest.fixture
def userfaultfd():
    """Skips without it, and says whether it sees the kernel's faults too."""
    if kernel.userfaultfd_features() is None:
        pytest.skip("the kernel forbids userfaultfd")
    return kernel.sees_kernel_faults()
