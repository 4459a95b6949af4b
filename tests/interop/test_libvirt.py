"""The manual's recipe for `virsh migrate`, between two libvirt daemons."""

import os
import socket
import uuid

import pytest

from harness import ROOT
from harness.manual import blocks_of
from harness.process import PATIENCE_S
from qemu_vm import assemble_guest

PREPARE, FAR_END, NEAR_END, MIGRATE = blocks_of(ROOT / "docs" / "tunnel.md", "bash")

# Each host gets an /etc, a /run and a /var of its own, and the user that Debian's package adds.
FURNISH = """
set -e
mount -t tmpfs tmpfs /mnt && mkdir /mnt/upper /mnt/work
mount -t overlay overlay -o lowerdir=/etc,upperdir=/mnt/upper,workdir=/mnt/work /etc
for place in /run /var/lib /var/log /var/cache; do mount -t tmpfs -o mode=755 tmpfs $place; done
sed -i /^libvirt-qemu:/d /etc/passwd /etc/group
echo "libvirt-qemu:x:$3:$3::/:/bin/false" >>/etc/passwd && echo "libvirt-qemu:x:$3:" >>/etc/group
echo "$1 host-b" >/mnt/hosts && mount --bind /mnt/hosts /etc/hosts
mkdir -p /etc/libvirt
echo "host_uuid='$2'" >/etc/libvirt/libvirtd.conf
echo "auth_unix_rw='none'" >>/etc/libvirt/libvirtd.conf
printf '%s\\n' 'security_driver="none"' 'cgroup_controllers=[]' 'namespaces=[]' \\
    'stdio_handler="file"' 'remember_owner=0' >/etc/libvirt/qemu.conf
"""

DOMAIN = """
<domain type='qemu'>
  <name>guest</name>
  <memory unit='MiB'>64</memory>
  <os><type arch='x86_64'>hvm</type><kernel>{kernel}</kernel></os>
  <devices>
    <serial type='unix'><source mode='bind' path='/run/guest.serial'/></serial>
    <controller type='usb' model='none'/>
    <memballoon model='none'/>
  </devices>
</domain>
"""


def answer_of_guest(host, question):
    with socket.socket(socket.AF_UNIX) as serial:
        serial.settimeout(PATIENCE_S)
        serial.connect(str(host.path("/run/guest.serial")))
        question(serial)
        return serial.recv(1)


@pytest.mark.parametrize("options", ["", "--parallel", "--postcopy --postcopy-after-precopy"],
                         ids=["precopy", "multifd", "postcopy"])
def test_virsh_migrate(start, verbena, two_hosts, folder, options):
    assert os.geteuid() == 0, "libvirt's system daemon needs root"
    here, there = two_hosts
    # Postcopy would otherwise need a sysctl of the whole machine.
    user = 0 if "postcopy" in options else 64055
    start(verbena, "keygen", "tunnel.key").exits()
    # It is idle, because libvirt allows no size at which 7.2's emulator keeps track of all writes.
    (folder / "guest.xml").write_text(DOMAIN.format(kernel=assemble_guest(folder, hot_mib=0)))

    def shell(host, script):
        return start(*host.prefix, "env", f"PATH={verbena.parent}:{os.environ['PATH']}", "bash",
                     "-ec", script)

    for name, host in ("host-a", here), ("host-b", there):
        host.do("bash", "-c", FURNISH, "bash", there.address, uuid.uuid4(), user)
        # The guests die with their daemon's process namespace.
        daemon = shell(host, "exec unshare --uts --pid --kill-child --mount-proc "
                             f"sh -c 'hostname {name} && libvirtd; exit'")
        daemon.wait_until(host.path("/run/libvirt/libvirt-sock").exists, "making its socket")
        shell(host, PREPARE).exits()
    far = shell(there, FAR_END)
    for end in far, shell(here, NEAR_END):
        end.says("Listening")

    shell(here, "virsh create --paused guest.xml").exits(patience=180)
    assert answer_of_guest(here, lambda _: shell(here, "virsh resume guest").exits()) == b"R"
    # This stands in for ssh.
    daemon = f"'qemu+unix:///system?socket={there.path('/run/libvirt/libvirt-sock')}'"
    migrate = MIGRATE.replace("qemu+ssh://host-b/system", daemon).strip()
    shell(here, f"{migrate} {options}").exits(patience=180)

    assert answer_of_guest(there, lambda serial: serial.sendall(b"V")) == b"K"
    assert "guest" not in shell(here, "virsh list --name").exits().stdout
    far.says(r"connection \d ended: it sent .* and received \d\d\.\d MiB")
