"""A guest with the kernel's Soft-RoCE at one end of a wire, and Verbena as nobody at the other."""

import shlex
import subprocess
from dataclasses import dataclass

from harness import TOOLS

KERNEL, VERBENA = "kernel", "verbena"
ADDRESSES = {KERNEL: "192.0.2.1", VERBENA: "192.0.2.2"}
AS_NOBODY = "ip netns exec peer setpriv --reuid=65534 --regid=65534 --clear-groups"

# `ready` is a TCP port, or `cm` for a listener of the connection manager.
PRELUDE = f'verbena() {{ timeout 60 {AS_NOBODY} "$@"; }}' + r"""
kernel() { timeout 60 "$@"; }
is_ready() {
    case $1:$2 in
        kernel:cm) rdma resource show cm_id | grep -q LISTEN ;;
        verbena:cm) ip netns exec peer grep -q roce/1/listener /proc/net/unix ;;
        kernel:*) ss -Hltn sport "$2" | grep -q . ;;
        verbena:*) ss -N peer -Hltn sport "$2" | grep -q . ;;
    esac
}
converse() {
    local name=$1 ready=$2 server=$3 client=$4
    eval "$server" >"$name.server" 2>&1 &
    until is_ready "${server%% *}" "$ready" || ! kill -0 $! 2>/dev/null; do sleep 0.1; done
    eval "$client" >"$name.client" 2>&1
    local status=$?
    wait $!
    echo "$? $status" >"$name.status"
}
trap 'dmesg >dmesg; rdma statistic show link rxe0/1 >statistics' EXIT
"""


def other(side):
    return KERNEL if side == VERBENA else VERBENA


@dataclass
class Outcome:
    statuses: tuple
    server: str
    client: str

    def assert_passed(self):
        assert self.statuses == (0, 0), f"{self.statuses}\n{self.server}\n{self.client}"


class Wire:
    """Collects commands, since a boot takes long, and then runs them all in one guest."""

    def __init__(self, folder, *guest_options):
        self.folder, self.guest_options = folder, guest_options
        self.script, self.names = PRELUDE, []

    def do(self, commands):
        self.script += f"{commands}\n"

    def converse(self, name, server, client, ready="cm"):
        """Each command begins with its side. The client starts when the server is ready."""
        self.do(f"converse {len(self.names)} {ready} {shlex.quote(server)} {shlex.quote(client)}")
        self.names.append(name)

    def run(self):
        (self.folder / "job").write_text(self.script)
        subprocess.run([TOOLS / "rxe-guest", "-w", "-t", "1500", *self.guest_options, "--", "bash",
                        "job"], cwd=self.folder, check=True)
        assert "bad ICRC" not in self.read("dmesg")
        return self

    def read(self, name):
        return (self.folder / name).read_text(errors="replace")

    def __getitem__(self, name):
        number = self.names.index(name)
        return Outcome(tuple(map(int, self.read(f"{number}.status").split())),
                       self.read(f"{number}.server"), self.read(f"{number}.client"))
