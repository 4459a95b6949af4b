"""Large and real files, on one host and between two."""

import tempfile
from pathlib import Path

import pytest

from harness import GIB, MIB, TOOLS
from harness.files import are_identical, space_used, write_noise
from harness.process import Process

SIZES = {"0 bytes": 0, "1 byte": 1, "1 GiB + 1": GIB + 1}
PATIENCE_S = 300


@pytest.fixture(scope="module", params=[*SIZES, "a Linux guest's memory"])
def file(request):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "in"
        if request.param in SIZES:
            write_noise(path, SIZES[request.param])
        else:
            guest = Process([TOOLS / "rxe-guest", "-m", 512, "-d", path, "--", "true"], cwd=folder)
            try:
                guest.exits(patience=2 * PATIENCE_S)
            finally:
                guest.close()
            assert space_used(path) > 32 * MIB
        yield path


@pytest.mark.parametrize("route", ["one host", "pin-all", "two hosts"])
def test_file(start, verbena, receive, two_hosts, folder, file, route, note):
    there = two_hosts[0]
    here = two_hosts[1] if route == "two hosts" else there
    receiver = receive("out", "--insecure", host=there.address, prefix=there.prefix)
    sender = start(*here.prefix, verbena, "send", file, receiver.address, "--insecure", "--json",
                   *(["--pin-all"] if route == "pin-all" else []))
    result = sender.exits(patience=PATIENCE_S).json
    receiver.exits()
    assert result["link"] == ("tcp" if route == "two hosts" else "local")
    assert are_identical(file, folder / "out")
    assert space_used(folder / "out") <= result["bytes"]["payload"] + MIB
    note(f"{result['pages']['normal']} pages with data, {result['pages']['zero']} zero")


def test_a_folder_takes_a_guest_with_a_return_path(start, verbena, launch, folder):
    (folder / "store").mkdir()
    server = start(verbena, "receive", "127.0.0.1:0", "--output-dir=store")
    source = launch("source", version="10")
    source.configure(["return-path"])
    source.qmp("migrate", {"uri": server.says(r"Listening on (\S+)\n")[1]})
    assert source.wait_for_migration()["status"] == "completed"
    server.says("Received store/.*guest.state")
