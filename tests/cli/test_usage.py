"""The command line itself."""

import re

import pytest

from harness import ROOT

COMMANDS = ["demo", "send", "receive", "tunnel", "inspect", "run", "doctor", "keygen"]


def test_help_lists_every_command(start, verbena):
    listed = re.findall(r"^  (\w+) ", start(verbena, "--help").exits().stdout, re.MULTILINE)
    assert listed == COMMANDS


def test_no_command_shows_the_help_as_a_mistake(start, verbena):
    bare = start(verbena).exits(2)
    assert "demo" in bare.stderr and not bare.stdout


def test_version(start, verbena):
    assert re.fullmatch(r"verbena \d+\.\d+\.\d+\n", start(verbena, "--version").exits().stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_option(start, verbena, command):
    options = set(re.findall(r"--[a-z-]+", start(verbena, command, "--help").exits().stdout))
    manual = set(re.findall(r"--[a-z-]+", (ROOT / "docs" / "command.md").read_text()))
    assert "--help" in options and options <= manual


@pytest.mark.parametrize("words, complaint", [
    ("frobnicate", "frobnicate"),
    ("demo --frobnicate", "--frobnicate"),
    ("demo --size lots", "--size: 'lots' is not a size"),
    ("demo --size 0", "--size: must be more than 0"),
    ("demo --size 99999999P", "too large"),
    ("demo --size 1M --dirty-set 2M", "--dirty-set: cannot be larger"),
    ("demo --dirty-set 0 --spoil stale", "idle"),
    ("demo --max-downtime 30", "with a unit"),
    ("demo --timeout 0s", "more than 0"),
    ("demo --max-bandwidth fast", "not a rate"),
    ("demo --device best", r"auto\|system\|soft"),
    ("demo --mode sideways", r"auto\|precopy"),
    ("send file", "ADDRESS is required"),
    ("receive 127.0.0.1:0", "--output or --output-dir is required"),
    ("receive 127.0.0.1 --output file", "has no port"),
    ("receive 127.0.0.1:65536 --output file", "port from 0 to 65535"),
    ("receive 127.0.0.1:0 --output file --report ./file", "would replace file"),
    ("send file 127.0.0.1:1 --report file", "would replace file"),
    ("run --", "COMMAND is required"),
    ("run --address here -- true", "'here' is no IPv4 or IPv6 address"),
])
def test_a_mistake_gets_one_line_and_status_2(start, verbena, words, complaint):
    assert start(verbena, *words.split()).fails(complaint, status=2).stdout == ""
