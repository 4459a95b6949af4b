"""The other ways to build and install Verbena. Those that clone take what is committed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import ROOT
from harness.manual import blocks_of, cmake_project
from harness.process import free_port, output_of

PATIENCE_S = 3600


@pytest.fixture
def finish(start):
    return lambda *command: start(*command).exits(patience=PATIENCE_S)


def test_fetch_content(start, finish, folder):
    project = cmake_project(folder / "project", "FetchContent")
    finish("cmake", "-GNinja", "-S", project, "-B", "build", f"-DVERBENA_URL=file://{ROOT}",
           "-DCMAKE_CXX_VISIBILITY_PRESET=hidden")
    finish("cmake", "--build", "build")
    port = free_port()
    receiver = start("build/move", "receive", f"127.0.0.1:{port}")
    receiver.listens(port)
    finish("build/move", "send", f"127.0.0.1:{port}")
    assert "add up" in receiver.exits().stdout


def test_clang(finish):
    finish("cmake", "-GNinja", "-S", ROOT, "-B", "build", "-DCMAKE_CXX_COMPILER=clang++-19",
           "-DVERBENA_WERROR=ON")
    finish("cmake", "--build", "build")
    assert finish("build/bin/verbena", "demo", "--size=64M", "--json").json["verified"]


@pytest.fixture
def fresh_debian(finish, folder):
    """Runs a script in a minimal Debian 12, which takes its packages from where this host does."""
    if os.geteuid() != 0:
        pytest.skip("the kernel lets only root make the device files of a new system")
    root = folder / "root"
    mirror = output_of("apt-get", "indextargets", "--format=$(REPO_URI)", "Codename: bookworm",
                       "Origin: Debian").split()[0]
    finish("debootstrap", "--variant=minbase", "bookworm", root, mirror)
    (root / "etc" / "hosts").write_text(Path("/etc/hosts").read_text())

    def run_inside(script):
        return finish("unshare", "--mount", "sh", "-ec", """
            mount -t proc proc "$0/proc"
            mount --rbind /dev "$0/dev"
            mount --rbind /sys "$0/sys"
            exec chroot "$0" env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin bash -ec "$1"
            """, root, script)
    run_inside.root = root
    return run_inside


def clone_into(root):
    subprocess.run(["git", "clone", "--quiet", ROOT, root / "verbena"], check=True)


def test_the_readmes_two_commands(fresh_debian):
    clone_into(fresh_debian.root)
    both = fresh_debian("cd verbena\n" + blocks_of(ROOT / "README.md", "sh")[0])
    assert "Verified" in both.stderr and "100% tests passed" in both.stdout


def test_the_deb(finish, fresh_debian):
    [deb] = re.findall(r".*\.deb", finish(ROOT / "dev", "package").stdout)
    (fresh_debian.root / "verbena.deb").write_bytes((ROOT / deb).read_bytes())
    port = free_port()
    used = fresh_debian(f"""
        apt-get -qq install -y --no-install-recommends /verbena.deb
        verbena demo
        apt-get -qq install -y --no-install-recommends rdmacm-utils
        verbena run -- rping -s -a 127.0.0.1 -p {port} -C 3 &
        until grep -q ':{port:04X} 0*:0000 0A' /proc/net/tcp; do kill -0 $!; done
        verbena run -- rping -c -a 127.0.0.1 -p {port} -C 3 -V -v""")
    assert "Verified" in used.stderr and used.stdout.count("ping data") == 3


def test_arm64(fresh_debian):
    clone_into(fresh_debian.root)
    [recipe] = [it for it in blocks_of(ROOT / "docs" / "install.md", "bash") if "arm64" in it]
    fresh_debian(f"cd verbena\n{recipe}")
    for product in ["bin/verbena", "lib/libverbena.so", "lib/verbena/libverbena-device.so"]:
        built = fresh_debian.root / "verbena" / "build" / "arm64" / product
        assert "AArch64" in output_of("readelf", "-h", built)
