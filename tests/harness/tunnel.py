"""The two ends of a tunnel, and what goes through it."""

import json
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.process import PATIENCE_S, Process, free_port

MARKER = "a-planted-marker"


def reports_of(end, count):
    """Waits for the JSON objects of that many connections."""
    end.wait_until(lambda: end.stdout.count("\n") >= count, f"the end of {count} connections")
    return sorted(map(json.loads, end.stdout.splitlines()), key=lambda it: it["connection"])


@dataclass
class Tunnel:
    """It leads from the socket `out` to the socket `in`, both in `folder`."""

    folder: Path
    near: Process
    far: Process
    relay: Process | None

    def connect(self, name="out"):
        client = socket.socket(socket.AF_UNIX)
        client.connect(str(self.folder / name))
        client.settimeout(PATIENCE_S)
        return client

    def stop(self):
        for end in self.near, self.far:
            end.signal(signal.SIGTERM)
            end.exits()


@pytest.fixture
def key(start, verbena):
    start(verbena, "keygen", "key").exits()
    return "--key-file=key"


@pytest.fixture
def relay(start):
    """Starts a relay, and returns it with its `address` set. See relay.py."""
    def start_relay(address, seed=0, longest_life=0, prefix=()):
        port = free_port()
        process = start(*prefix, sys.executable, Path(__file__).with_name("relay.py"), port,
                        *address.split(":")[1:], seed, longest_life, MARKER)
        process.says("listening")
        process.address = f"rdma:127.0.0.1:{port}"
        return process
    return start_relay


@pytest.fixture
def tunnel(start, verbena, relay, folder):
    """Starts both ends. `relayed` has the arguments for a relay between them."""
    def start_ends(*options, hosts=None, relayed=None, prefix=(), ends=("unix:out", "unix:in")):
        here, there = ([*host.prefix, *prefix] for host in hosts) if hosts else (prefix, prefix)
        options += ("--json", *["--link=tcp"] * (relayed is not None))
        far = start(*there, verbena, "tunnel",
                    f"rdma:{hosts[1].address if hosts else '127.0.0.1'}:0", ends[1], *options)
        far.address = far.says(r"Listening on (\S+)\n")[1]
        between = None if relayed is None else relay(far.address, prefix=here, **relayed)
        near = start(*here, verbena, "tunnel", ends[0], (between or far).address, *options)
        near.address = near.says(r"Listening on (\S+)\n")[1]
        return Tunnel(folder, near, far, between)
    return start_ends


@pytest.fixture
def through(launch, folder):
    """Moves a running guest through a tunnel to a new QEMU, and returns that one once verified."""
    capabilities = {"precopy": [], "multifd": ["multifd"],
                    "postcopy": ["postcopy-ram", "postcopy-preempt"]}

    def migrate(source, name, mode, **options):
        (folder / "in").unlink(missing_ok=True)
        target = launch(name, "-incoming", "defer", **options)
        # One guest may move in every mode.
        off = [{"capability": it, "state": False} for it in ("postcopy-preempt", "postcopy-ram",
                                                             "multifd")]
        # Postcopy ignores this limit, which keeps precopy from finishing first.
        limit = {"max-bandwidth": 1 << 20} if mode == "postcopy" else {}
        for vm in source, target:
            vm.qmp("migrate-set-capabilities", {"capabilities": off})
            vm.configure(capabilities[mode], {"downtime-limit": 5000} | limit)
        target.qmp("migrate-incoming", {"uri": f"unix:{folder}/in"})
        target.qmp("cont")
        source.qmp("migrate", {"uri": f"unix:{folder}/out"})
        if mode == "postcopy":
            source.qmp("migrate-start-postcopy")
        target.sent = source.wait_for_migration()
        assert target.sent["status"] == target.wait_for_migration()["status"] == "completed"
        assert target.is_intact()
        source.process.kill()
        return target
    return migrate
