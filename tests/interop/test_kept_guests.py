"""Files from QEMU's mapped-ram and from a real libvirt are restored, eagerly and lazily."""

import os

import pytest

from harness import MIB, TOOLS
from harness.process import output_of
from harness.qemu import EVERY_QEMU, save_by_qemu
from qemu_vm import assemble_guest

LIBVIRT = ("libvirt-daemon-driver-qemu,libvirt-clients,libvirt-daemon-common,libvirt-daemon-log,"
           "bash,base-files,coreutils,gzip,zstd,xz-utils,bzip2")
DOMAIN = """
<domain type='qemu'><name>guest</name><memory unit='MiB'>32</memory>
  <os><type arch='x86_64' machine='pc'>hvm</type><kernel>/guest</kernel></os>
  <features><acpi/></features>
  <devices><controller type='usb' model='none'/><memballoon model='none'/>
    <serial type='file'><source path='/serial'/></serial></devices>
</domain>"""
SETTINGS = """
user = "+0"\ngroup = "+0"\nsecurity_driver = "none"\nstdio_handler = "file"\nnamespaces = []
cgroup_controllers = []\ndynamic_ownership = 0\nremember_owner = 0\nseccomp_sandbox = 0
"""
# libvirt's driver runs inside virsh, in a root of its own, and with no daemon.
SAVE = """
set -e
mkdir upper work root
mount -t overlay -o lowerdir=libvirt,upperdir=upper,workdir=work overlay root
cp guest domain.xml root
mkdir -p root/embed/etc root/dev root/proc root/sys root/tmp
cp qemu.conf root/embed/etc
printf '%s:x:0:0::/:/bin/bash\\n' root libvirt-qemu >root/etc/passwd
printf '%s:x:0:\\n' root libvirt-qemu kvm >root/etc/group
mount --rbind /dev root/dev; mount -t proc proc root/proc; mount -t sysfs -o ro sysfs root/sys
chroot root /usr/bin/bash -ec '
    virsh="virsh -c qemu:///embed?root=/embed"
    $virsh create /domain.xml
    until [[ -s /serial ]]; do sleep 0.1; done
    $virsh save guest /state --image-format '$0
mv root/state state
"""


def restore_every_way(incoming, start, verbena, file, *extra, version, **machine):
    for over, mode in [("rdma", "precopy"), ("unix", "precopy"), ("unix", "postcopy"),
                       *[("rdma", "postcopy")] * (version == "10")]:
        target = incoming(*extra, over=over, version=version, **machine,
                          capabilities=["postcopy-ram"] * (mode == "postcopy"))
        start(verbena, "send", "--qemu", f"--mode={mode}", file, target.address).exits()
        target.qmp("cont")
        assert target.is_intact()
        target.qmp("quit")
        target.process.wait(60)


@pytest.mark.parametrize("capabilities, offset", [([], 0), (["multifd"], 0), ([], 8192)])
@pytest.mark.parametrize("version", ["10", "11"])
def test_mapped_ram(launch, incoming, start, verbena, folder, version, capabilities, offset):
    start(EVERY_QEMU[version], "--version").exits(patience=600)
    source = launch("source", version=version, size_mib=64)
    source.boot()
    save_by_qemu(source, f"file:{folder}/state,offset={offset}", ["mapped-ram", *capabilities])
    with open(folder / "state", "rb") as file:
        file.seek(offset)
        found = start(verbena, "inspect", "--json", "-", stdin=file).exits().json
    assert found["format"] == ["mapped-ram"]
    assert found["ram_size"] == source.qmp("query-migrate")["ram"]["total"]
    if offset == 0:
        start("zstd", "-1", "state").exits()
        for name in ["state", "state.zst"]:
            restore_every_way(incoming, start, verbena, name, version=version, size_mib=64)


@pytest.mark.skipif(os.geteuid() != 0, reason="libvirt gets a root of its own")
@pytest.mark.parametrize("image_format, layers", [
    ("raw", ["stream"]), ("sparse", ["mapped-ram"]),
    *[(name, [name, "stream"]) for name in ("gzip", "zstd", "xz", "bzip2")]])
def test_virsh_save(incoming, start, verbena, folder, image_format, layers):
    (folder / "libvirt").symlink_to(output_of(TOOLS / "unstable", LIBVIRT, "--root").strip())
    assemble_guest(folder, hot_mib=4)
    (folder / "domain.xml").write_text(DOMAIN)
    (folder / "qemu.conf").write_text(SETTINGS)
    start("unshare", "--mount", "--net", "--pid", "--kill-child", "bash", "-c", SAVE,
          image_format).exits(patience=120)

    found = start(verbena, "inspect", "--json", "state").exits().json
    assert found["format"] == ["libvirt", *layers]
    restore_every_way(incoming, start, verbena, "state", *found["qemu_options"], version="11")


@pytest.mark.parametrize("program", ["gzip", "zstd"])
def test_unpacking_takes_little_memory(launch, start, verbena, folder, note, program):
    source = launch("source", size_mib=512)
    source.boot()
    save_by_qemu(source, f"exec:cat >{folder}/state")
    start(program, "-1", "state").exits(patience=300)
    [packed] = folder.glob("state.*")
    _, status, usage = os.wait4(start(verbena, "inspect", packed).pid, 0)
    assert status == 0 and usage.ru_maxrss * 1024 < 100 * MIB
    note(f"{usage.ru_maxrss >> 10} MiB at the peak, for 512")
