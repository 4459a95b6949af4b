"""The usual locked-memory limit, on the kernel's RDMA stack, which enforces it."""

import pytest

from harness import MIB, TOOLS

ORDINARY_USER = ["prlimit", f"--memlock={8 * MIB}", "setpriv", "--reuid=65534", "--regid=65534",
                 "--clear-groups", "--inh-caps=-all"]
DEMO = ["demo", "--device=system", "--size=128M", "--dirty-set=1M", "--dirty-rate=1M", "--json"]


@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
@pytest.mark.parametrize("security", ["none", "encrypted"])
def test_under_8_mib_of_locked_memory(start, verbena, folder, note, mode, security):
    start(verbena, "keygen", "key").exits()
    (folder / "key").chmod(0o644)
    option = "--insecure" if security == "none" else f"--key-file={folder / 'key'}"
    result = start(TOOLS / "rxe-guest", "-t", 600, "--", *ORDINARY_USER, verbena, *DEMO, option,
                   f"--mode={mode}").exits(patience=900).json
    assert result["verified"]
    assert (result["device"], result["mode"], result["security"]) == ("rxe0", mode, security)
    note(f"{result['total_ms']:.0f} ms")


def test_pin_all_names_the_limit(start, verbena):
    guest = start(TOOLS / "rxe-guest", "--", *ORDINARY_USER, verbena, *DEMO, "--pin-all")
    assert "ulimit -l) is 8192 KiB" in guest.exits(1, patience=600).json["error"]
