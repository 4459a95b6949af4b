"""The RoCE link against the kernel's Soft-RoCE, with each as client and as server."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, MIB, TOOLS
from harness.files import are_identical, write_noise
from harness.wire import ADDRESSES, AS_NOBODY, KERNEL, VERBENA, Wire, other

SIDES = [VERBENA, KERNEL]
BY_HAND = 18515  # The TCP port on which these programs meet.
RPING = "rping -s -a {A} -C 50 -S 9000 -V", "rping -c -a {A} -C 50 -S 9000 -V", "cm"
PROGRAMS = {
    "rping": RPING,
    "rdma_server": ("rdma_server -s {A}", "rdma_client -s {A}", "cm"),
    "ucmatose": ("ucmatose -c 3", "ucmatose -c 3 -s {A}", "cm"),
    "udaddy": ("udaddy", "udaddy -s {A}", "cm"),
    "rstream": ("rstream -b {A} -S 65536 -C 10 -I 2", "rstream -s {A} -S 65536 -C 10 -I 2", "cm"),
    **{command: (command, command + " {A}", BY_HAND) for command in [
        *(f"ibv_{kind}_pingpong -g 1 -n 50 -c" for kind in ["rc", "uc"]),
        "ibv_ud_pingpong -g 1 -n 50", "ibv_srq_pingpong -g 1 -n 50 -q 4 -c",
        *(f"ibv_rc_pingpong -g 1 -n 5 -c -s 20001 -m {mtu}" for mtu in [256, 4096])]},
    **{f"ib_{verb}_{measure} {setup}": (
        f"ib_{verb}_{measure} -F -n 20 {setup}", f"ib_{verb}_{measure} -F -n 20 {setup} {{A}}",
        ready)
       for verb in ["write", "read", "send", "atomic"] for measure in ["bw", "lat"]
       for setup, ready in [("-x 1", BY_HAND), ("-R", "cm")]},
}


@pytest.fixture(scope="module")
def new_wire(verbena):
    """Gives a Wire whose `add` puts a stock program's server and client on opposite sides."""
    with tempfile.TemporaryDirectory() as parent:
        def make(*guest_options):
            wire = Wire(Path(tempfile.mkdtemp(dir=parent)), *guest_options)
            for folder in Path(parent), wire.folder:
                folder.chmod(0o777)

            def add(name, program, side, addresses=ADDRESSES):
                server, client, ready = program
                by_hand = f"--address={addresses[VERBENA]}" * (ready == BY_HAND)
                before = {KERNEL: KERNEL, VERBENA: f"{VERBENA} {verbena} run --link=roce --check "
                                                   f"{by_hand} --"}
                wire.converse((name, side), f"{before[side]} {server.format(A=addresses[side])}",
                              f"{before[other(side)]} {client.format(A=addresses[side])}", ready)
            wire.add = add
            return wire
        yield make


@pytest.fixture(scope="module")
def programs(new_wire):
    wire = new_wire()
    for name, program in PROGRAMS.items():
        for side in SIDES:
            wire.add(name, program, side)
    return wire.run()


@pytest.mark.parametrize("server", SIDES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_roce_program(programs, name, server):
    programs[name, server].assert_passed()


@pytest.fixture(scope="module")
def hardships(new_wire):
    wire = new_wire("-M", "sch_netem")
    ipv6 = {KERNEL: "fd00::1", VERBENA: "fd00::2"}
    wire.do(f"ip address add {ipv6[KERNEL]}/64 dev wire0 nodad")
    wire.do(f"ip -n peer address add {ipv6[VERBENA]}/64 dev wire1 nodad")
    for side in SIDES:
        wire.add("IPv6", RPING, side, ipv6)
    wire.do("ip link set wire0 mtu 1500; ip -n peer link set wire1 mtu 1500")
    for side in SIDES:
        wire.add("an MTU of 1500", RPING, side)
    wire.do("tc qdisc add dev wire0 root netem loss 2%")
    wire.do("tc -n peer qdisc add dev wire1 root netem loss 2%")
    for side in SIDES:
        wire.add("2% loss", RPING, side)
    wire.do("{ tc -s qdisc show dev wire0; tc -n peer -s qdisc show dev wire1; } >losses")
    return wire.run()


@pytest.mark.parametrize("server", SIDES)
@pytest.mark.parametrize("hardship", ["IPv6", "an MTU of 1500", "2% loss"])
def test_roce_rping_with(hardships, hardship, server):
    hardships[hardship, server].assert_passed()
    assert len(re.findall(r"dropped [1-9]", hardships.read("losses"))) == 2


def test_roce_rping_on_linux_6_12(start, new_wire):
    listed = start("apt-cache", "search", "--names-only",
                   r"^linux-image-6\.12.*[0-9o]-amd64-unsigned$")
    wire = new_wire("-k", max(listed.exits().stdout.splitlines()).split()[0])
    for side in SIDES:
        wire.add("rping", RPING, side)
    wire.do("uname -r >release")
    assert wire.run().read("release").startswith("6.12")
    for side in SIDES:
        wire["rping", side].assert_passed()


def test_roce_says_that_the_kernel_has_the_port(new_wire, verbena):
    wire = new_wire()
    wire.do(f"{verbena} receive 127.0.0.1:4444 --link=roce -o out 2>said; echo $? >>said")
    assert re.search(r"(?s)Soft-RoCE has it.*network namespace.*\n1\n", wire.run().read("said"))


@pytest.fixture(scope="module")
def migrations(new_wire, verbena):
    wire = new_wire()
    write_noise(wire.folder / "in", 9 * MIB + 1).chmod(0o644)
    wire.do(f"{verbena} keygen key && chmod 644 key && cp {BUILD}/tests/live_peer /tmp")
    device = {KERNEL: "--device=system", VERBENA: "--link=roce"}
    setting = {KERNEL: f"env VERBENA_TEST_SYSTEM_ADDRESS={ADDRESSES[KERNEL]}",
               VERBENA: f"env VERBENA_LINK=roce VERBENA_DEVICE_LIBRARY="
                        f"{verbena.parents[1]}/lib/verbena/libverbena-device.so"}
    for to in SIDES:
        address, away = f"{ADDRESSES[to]}:4444", other(to)
        wire.converse(("file", to),
                      f"{to} {verbena} receive {address} {device[to]} --key-file=key -o /tmp/{to}",
                      f"{away} {verbena} send in {address} {device[away]} --key-file=key --json")
        wire.do(f"cp /tmp/{to} .")
        for mode in "precopy", "postcopy":
            wire.converse((mode, to),
                          f"{to} {setting[to]} /tmp/live_peer receive {mode} {address} never",
                          f"{away} {setting[away]} /tmp/live_peer send {mode} {address} never")
    return wire.run()


def json_in(text):
    return json.loads(re.search(r"^\{.*", text, re.MULTILINE)[0])


@pytest.mark.parametrize("destination", SIDES)
def test_roce_file(migrations, destination):
    migrations["file", destination].assert_passed()
    sent = json_in(migrations["file", destination].client)
    assert sent["device"] == ("rxe0" if destination == VERBENA else "verbena0")
    assert sent["link"] == "roce"
    assert are_identical(migrations.folder / "in", migrations.folder / destination)


@pytest.mark.parametrize("destination", SIDES)
@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
def test_roce_migration(migrations, note, mode, destination):
    outcome = migrations[mode, destination]
    outcome.assert_passed()
    sent, received = json_in(outcome.client), json_in(outcome.server)
    assert received["verified"] and sent["mode"] == mode
    assert {sent["device"], received["device"]} == {"rxe0", "verbena0"}
    note(f"{sent['total_ms']:.0f} ms")


def test_roce_saves_a_guest_of_a_qemu_on_the_kernel(new_wire, verbena):
    wire = new_wire()
    # The tool's own folder must be open to nobody.
    (wire.folder / "verbena").write_text(
        f'chmod 777 /tmp/work/*; exec {AS_NOBODY} {verbena} "$@" --link=roce\n')
    wire.do(f"mkdir /tmp/work; TMPDIR=/tmp/work {TOOLS}/qemu-round-trip '--verbena=sh verbena' "
            f"--uri=rdma:{ADDRESSES[VERBENA]}:4444 --restore=qemu --size=16 --pad --workload=dirty "
            "--working-set=1 --timeout=300 --downtime-limit=20000 >result || :")
    result = json.loads(wire.run().read("result"))
    assert result["verified"] and result["saved"]["link"] == "roce", result


ISER = """
set -e
truncate -s 32M /tmp/disk && chmod 666 /tmp/disk
on_roce() {{ {as_nobody} env TGT_IPC_SOCKET=/tmp/tgt {verbena} run --link=roce --check -- "$@"; }}
on_roce /usr/sbin/tgtd --foreground >tgtd 2>&1 &
until is_ready verbena cm; do kill -0 $!; sleep 0.1; done
# With iSER, tgtd admits an initiator only if both its address and its name are bound.
for what in '-m target -o new -T iqn.2026-01.test:disk' '-m logicalunit -o new -l 1 -b /tmp/disk' \\
    '-m target -o bind -I ALL' '-m target -o bind -Q iqn.2026-01.test:client'; do
    on_roce /usr/sbin/tgtadm --lld iser -t 1 $what
done
echo InitiatorName=iqn.2026-01.test:client >/etc/iscsi/initiatorname.iscsi
mkdir -p /run/lock && /sbin/iscsid --foreground >iscsid 2>&1 &
node="/sbin/iscsiadm -m node -T iqn.2026-01.test:disk -p $PEER_ADDR -I iser"
$node -o new && timeout 60 $node --login
timeout 30 sh -c 'until [ -b /dev/sda ]; do sleep 0.1; done'
timeout 120 dd if=in of=/dev/sda bs=256K oflag=direct
timeout 120 dd if=/dev/sda of=back bs=256K count=16 iflag=direct
head -c 4M /tmp/disk >stored
timeout 60 $node --logout
"""


def test_roce_serves_the_kernels_iser_initiator(new_wire, verbena):
    wire = new_wire("-m", "3072", "-M", "ib_iser", "-M", "sd_mod")  # tgtd takes 1 GiB.
    file = write_noise(wire.folder / "in", 4 * MIB)
    wire.do(ISER.format(as_nobody=AS_NOBODY, verbena=verbena))
    try:
        wire.run()
    finally:
        print(*(wire.read(name)[-3000:] for name in ["tgtd", "iscsid", "dmesg"]))
    assert are_identical(file, wire.folder / "back") and are_identical(file, wire.folder / "stored")
