"""The device in /sys and /dev and behind dlopen, and everything else as it was."""

import ipaddress
import json
import os
import random
import re
import shutil
import sys

import pytest

from harness import ROOT, UNPRIVILEGED
from harness.fixtures import install

HOME = "/sys/class/infiniband/verbena0"


@pytest.fixture
def shell(start, run):
    return lambda script, *options: start(*UNPRIVILEGED, *run, *options, "bash", "-ec", script)


def test_every_call_sees_the_files(start, run, build):
    program = build("device/discovery/path_calls.c")
    assert start(*UNPRIVILEGED, *run, program).exits().stdout == ""
    unseen = start("env", "VERBENA_DISCOVERY=off", *run, program).exits(1).stdout
    assert len(unseen.splitlines()) >= 40
    start(*run, "env", "VERBENA_DISCOVERY=off", program).exits(1)


def test_the_usual_commands_work_there(shell):
    shown = shell(f"""
        ls -l /dev/infiniband | grep -c '^crw-rw-rw-'
        cd /sys/class/infiniband && ls && cat */ports/1/gid_attrs/{{types,ndevs}}/1
        test -d ../../kernel && ls verbena0/device/net && readlink -f {HOME}/device
        find -L /sys/class/infiniband -name numa_node; ls -lR {HOME}/ >/dev/null""").exits()
    assert shown.stderr == "" and shown.stdout.splitlines() == [
        "2", "verbena0", "RoCE v2", "lo", "lo", "/sys/devices/verbena/adapter",
        f"{HOME}/device/numa_node"]


def test_the_files_cannot_be_changed(start, run):
    for path in [f"{HOME}/node_desc", f"{HOME}/new", "/dev/infiniband/new"]:
        start(*run, "sh", "-c", f"echo x >{path}").exits(2).says("Permission denied")
    start(*run, "sh", "-c", f"cd {HOME} && echo x >node_desc").exits(2).says("Permission denied")


@pytest.mark.parametrize("has_address", [False, True])
def test_the_files_agree_with_the_device(start, run, two_hosts, has_address):
    host = two_hosts[0]
    inside = [*host.prefix, *run, *(["--address", host.address] if has_address else [])]
    listing = start(*inside, "grep", "-R", ".", f"{HOME}/").exits().stdout
    files = dict(re.findall(rf"{HOME}/(.*?):(.*)", listing))
    facts = start(*inside, "ibv_devinfo", "-v").exits().stdout

    for field, file in [("node_guid", "node_guid"), ("sys_image_guid", "sys_image_guid"),
                        ("fw_ver", "fw_ver"), ("port_cap_flags", "ports/1/cap_mask"),
                        ("link_layer", "ports/1/link_layer")]:
        assert re.search(rf"\t{field}:\s+(.*)", facts)[1] == files[file]
    gids = re.findall(r"GID\[ *(\d)\]:\s+(.*), (.*)", facts)
    assert len(gids) == 2
    for index, gid, kind in gids:
        assert ipaddress.ip_address(gid) == ipaddress.ip_address(files[f"ports/1/gids/{index}"])
        assert files[f"ports/1/gid_attrs/types/{index}"] == kind
        assert files[f"ports/1/gid_attrs/ndevs/{index}"] == ("wire" if has_address else "lo")
    cpus = os.sysconf("SC_NPROCESSORS_CONF")
    assert int(files["device/local_cpus"].replace(",", ""), 16) == (1 << cpus) - 1


LOOK = """
import ctypes, json, os, sys
realpath = ctypes.CDLL(None).realpath
realpath.restype = ctypes.c_char_p
def look(path):
    resolved = (realpath(path.encode(), None) or b"").decode().removeprefix(sys.argv[1])
    return [resolved, os.path.islink(path), os.path.isdir(path), os.path.isfile(path)]
print(json.dumps([look(sys.argv[1] + path) for path in json.load(open("paths"))]))
"""


def test_paths_resolve_as_the_kernel_resolves_them_in_a_copy(start, run, verbena, folder):
    model = folder / "model"
    shutil.copytree(verbena.parents[1] / "lib/verbena/sysroot", model, symlinks=True)
    choices = random.Random(1)
    paths = []
    for _ in range(500):
        path = "/sys/class/infiniband"
        for _ in range(choices.randrange(8)):
            here = f"{model}{path}"
            # Above the device's own folders, the host has other entries than the copy.
            if not (os.path.isdir(here)
                    and re.search("infiniband|verbena", os.path.realpath(here))):
                break
            path += "/" + choices.choice([*sorted(os.listdir(here)) * 3, ".", "..", "", "absent"])
        paths.append(path)
    (folder / "paths").write_text(json.dumps(paths))

    expected = start(sys.executable, "-c", LOOK, model).exits().json
    assert sum(is_file for *_, is_file in expected) > 50
    assert start(*run, sys.executable, "-c", LOOK, "").exits().json == expected


def test_other_programs_behave_the_same(start, run, folder):
    (folder / "script").write_text(f"""
        mkdir -p sys/class/infiniband/verbena0 && echo own >sys/class/infiniband/verbena0/file
        cat sys/class/infiniband/*/file; ls /sys/class /dev/null /dev/infinibands "" 2>&1
        git init -q . && git add . && git write-tree
        cc -O1 -c {ROOT}/tests/device/discovery/loader.c && cksum loader.o
        (umask 027; : >verbena.log; stat -c %a verbena.log); readlink -f verbena.log/x; echo $?
        {sys.executable} -c 'import ctypes, glob, ssl; print(glob.glob("sys/*/*"))
print(ctypes.CDLL(None).access(None, 0), ctypes.CDLL("libm.so.6").ilogb(ctypes.c_double(8)))'
        """)
    outputs = []
    for name, prefix in [("plain", []), ("preloaded", run)]:
        (folder / name).mkdir()
        ended = start(*prefix, "bash", "-c", f"cd {name} && . ../script").exits()
        outputs.append((ended.stdout, ended.stderr))
    assert outputs[0] == outputs[1] and outputs[0][0].endswith("-1 3\n")


@pytest.mark.parametrize("name", [
    "libibverbs.so", "libibverbs.so.1", "librdmacm.so.1", "/usr/lib64/libibverbs.so.1.14.44.0"])
def test_dlopen_gives_the_device(start, run, build, name):
    assert start(*run, build("device/discovery/loader.c"), name).exits().stdout == "verbena0\n"


def test_dlopen_still_searches_the_callers_runpath(start, run, build, folder):
    (folder / "plugins").mkdir()
    build("device/discovery/loader.c", "-shared", "-fPIC", "-DPLUGIN", name="plugins/libown.so")
    loader = build("device/discovery/loader.c", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/plugins")
    for name in ["libown.so", "$ORIGIN/plugins/libown.so"]:
        assert start(*run, loader, name).exits().stdout == "plugin\n"
    assert "No such file" in start(*run, loader, "libibverbs.so.old").exits(1).stdout


def test_for_a_user_who_cannot_enter_the_installation(start, folder):
    (folder / "private").mkdir(0o700)
    verbena = install(folder / "private" / "tree")
    assert start(verbena, "run", *UNPRIVILEGED, "cat", f"{HOME}/node_desc").exits().stdout == (
        "verbena0\n")
