"""A live workload between two network namespaces, whose wire is cut for 3 s."""

import time

import pytest

from harness import BUILD, MIB

PEER = BUILD / "tests" / "live_peer"
CUT_S = 3


def go_silent(host, port):
    host.do("ip", "link", "set", "wire", "down")


def reset(host, port):
    """TCP would ride out 3 s of silence by itself, so this also ends the connections."""
    host.do("ip", "link", "set", "wire", "down")
    host.do("ss", "--kill", "--tcp", "state", "established", f"sport = {port}")


@pytest.mark.parametrize("cut", [go_silent, reset])
@pytest.mark.parametrize("mode, stage", [
    ("precopy", "streaming"), ("precopy", "loading"), ("precopy", "resuming"),
    ("postcopy", "loading"), ("postcopy", "resuming"), ("postcopy", "streaming")])
def test_cut_link(start, two_hosts, note, mode, stage, cut):
    near, far = two_hosts
    address = f"{far.address}:4444"
    receiver = start(*far.prefix, PEER, "receive", mode, address, stage)
    receiver.says("listening")
    sender = start(*near.prefix, PEER, "send", mode, address, "never")
    receiver.says(f"at {stage}")
    cut(far, 4444)
    receiver.press_enter()
    time.sleep(CUT_S)
    far.do("ip", "link", "set", "wire", "up")

    sent, received = sender.exits().json, receiver.exits().json
    assert received["verified"] and sent["status"] == "completed" and sent["mode"] == mode
    # What the workload rewrites is 8 MiB, which may go in a few rounds.
    assert received["bytes"]["payload"] < (64 + 3 * 8) * MIB + sent["bytes"]["resent"]
    note(f"{sent['reconnections']} reconnections; {received['bytes']['payload'] / MIB:.0f} MiB "
         f"for 64, {sent['bytes']['resent'] / MIB:.1f} in flight")
