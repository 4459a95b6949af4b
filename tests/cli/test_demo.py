"""`verbena demo`."""

import contextlib
import os
import pty
import re
import select
import signal

import pytest

from harness import CONTAINED, MIB, UNPRIVILEGED, kernel
from harness.files import write_noise
from harness.process import PATIENCE_S, wait_until

SMALL = ["--size=32M", "--dirty-set=4M", "--dirty-rate=20M"]
OUTRUNNING = ["--size=8M", "--dirty-rate=1G", "--max-bandwidth=64M", "--max-downtime=5ms"]
ENDLESS = ["--size=32M", "--max-bandwidth=100K"]


@pytest.fixture
def demo(start, verbena):
    return lambda *options, prefix=(): start(*prefix, verbena, "demo", "--json", *options)


def verified(process):
    result = process.exits().json
    assert (result["status"], result["verified"], result["error"]) == ("completed", True, None)
    return result


def destination_of(process):
    """Its process id and address."""
    found = process.says(r"moves to process (\d+), at (rdma:[\d.:]+)")
    return int(found[1]), found[2]


def is_receiving(pid):
    with open(f"/proc/{pid}/smaps") as maps:  # Only the workload's memory asks for huge pages.
        return re.search(r"Rss: +[1-9].*\n(?:\w+: .*\n)*?VmFlags:.* hg", maps.read())


def has_ended(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_reports_figures_that_add_up(demo):
    result = verified(demo(*SMALL, "--mode=precopy"))
    assert (result["mode"], result["device"], result["link"]) == ("precopy", "verbena0", "local")
    pages, size = result["pages"], result["bytes"]
    assert (pages["zero"], pages["requested"]) == (0, 0)
    assert size["payload"] == pages["normal"] * result["page_size"] >= 32 * MIB
    assert size["total"] == size["payload"] + size["control"] and size["control"] > 0
    assert sum(result["phases_ms"].values()) == pytest.approx(result["total_ms"], abs=0.01)
    assert result["downtime_ms"] > 0 and result["rounds"] >= 1


def test_an_idle_workload_moves_each_page_once(demo):
    assert verified(demo("--size=8M", "--dirty-set=0"))["bytes"]["payload"] == 8 * MIB


@pytest.mark.parametrize("size", ["1", "12K", "2049K"])
def test_any_size_works_with_the_default_dirty_set(demo, size):
    verified(demo("--size", size))


@pytest.mark.parametrize("tracker", ["auto", "async", "sync", "bitmap"])
def test_pages_written_on_the_way_are_sent_again(demo, tracker):
    needs = {"async": kernel.ASYNCHRONOUS_PROTECTION, "sync": kernel.WRITE_PROTECTION}
    if tracker in needs and not kernel.has_feature(needs[tracker]):
        pytest.skip("the kernel lacks this write protection")
    process = demo(*SMALL, "--max-bandwidth=200M", "--tracker", tracker)
    assert verified(process)["bytes"]["payload"] > 32 * MIB


def test_only_verify_compares_pages(demo):
    assert verified(demo(*SMALL))["verification"] == {"compared": 0, "mismatched": 0}
    assert verified(demo(*SMALL, "--verify"))["verification"]["compared"] > 0


def test_with_everything_pinned(demo):
    verified(demo(*SMALL, "--pin-all"))


def test_on_the_tcp_link(demo):
    assert verified(demo(*SMALL, "--link=tcp"))["link"] == "tcp"


def test_as_an_unprivileged_user(demo):
    verified(demo(*SMALL, prefix=UNPRIVILEGED))


def test_where_userfaultfd_and_the_direct_copy_are_denied(demo):
    result = verified(demo(*SMALL, prefix=[*CONTAINED, *UNPRIVILEGED]))
    assert (result["tracker"], result["link"]) == ("bitmap", "local")


def test_a_tracker_that_is_denied_is_an_error(demo):
    demo(*SMALL, "--tracker=async", prefix=CONTAINED).fails("userfaultfd")


@pytest.mark.parametrize("harm", ["stale", "damaged"])
def test_one_spoiled_page_fails_the_check(demo, harm):
    result = demo(*SMALL, "--spoil", harm).fails(r"page \d+ of 8192 does not hold").json
    assert (result["status"], result["verified"]) == ("failed", False)


def test_a_workload_that_never_converges_stays_at_the_source(demo):
    process = demo("--size=4M", "--dirty-rate=1G", "--max-bandwidth=16M", "--max-downtime=1ms",
                   "--timeout=1s", "--mode=precopy").fails("dirt.*/s.*/s")
    assert (process.json["status"], process.json["source_intact"]) == ("failed", True)
    assert "still running" in process.stderr


@pytest.mark.parametrize("prefix", [[], UNPRIVILEGED], ids=["as is", "unprivileged"])
@pytest.mark.parametrize("link", ["auto", "tcp"])
@pytest.mark.parametrize("mode", ["auto", "postcopy"])
def test_such_a_workload_moves_by_postcopy(demo, mode, link, prefix):
    result = verified(demo(*OUTRUNNING, "--mode", mode, "--link", link, prefix=prefix))
    assert result["mode"] == "postcopy" and result["pages"]["requested"] > 0
    assert 0 < result["fault_us"]["p50"] <= result["fault_us"]["p99"]
    assert sum(bucket["count"] for bucket in result["fault_us"]["histogram"]) == result["faults"]
    assert sum(result["phases_ms"].values()) == pytest.approx(result["total_ms"], abs=0.01)


def test_or_by_precopy_once_it_is_throttled(demo):
    assert verified(demo(*OUTRUNNING, "--mode=precopy", "--throttle"))["mode"] == "precopy"


def test_without_userfaultfd_postcopy_is_refused_and_auto_says_why(demo):
    refused = demo(*SMALL, "--mode=postcopy", prefix=CONTAINED).fails("userfaultfd.*allow it")
    assert refused.json["source_intact"] and refused.json["downtime_ms"] == 0
    demo(*SMALL, prefix=CONTAINED).exits().says("keeping to precopy.*userfaultfd")


@pytest.mark.parametrize("victim", ["source", "destination"])
def test_a_death_in_postcopy_is_reported_as_what_it_is(demo, victim):
    process = demo(*ENDLESS, "--mode=postcopy", "--dirty-rate=40K", "--timeout=2s",
                   "--progress=json")
    destination, _ = destination_of(process)
    process.says('"phase":"postcopy"')
    os.kill(process.pid if victim == "source" else destination, signal.SIGKILL)
    wait_until(lambda: has_ended(destination), "the destination's end")
    if victim == "source":
        process.fails(r"source is lost, with \d+ pages missing", status=-signal.SIGKILL)
    else:
        assert process.fails("died", status=3).json["status"] == "in-doubt"


def test_ctrl_c_in_postcopy_lets_it_finish_and_says_so(demo):
    process = demo("--size=8M", "--max-bandwidth=8M", "--dirty-rate=40K", "--mode=postcopy",
                   "--progress=json")
    process.says('"phase":"postcopy"')
    os.killpg(process.pid, signal.SIGINT)
    assert verified(process)["status"] == "completed"


def test_more_than_the_machine_holds_is_refused_at_once(demo):
    assert demo("--size=1P").fails("smaller --size").json["verified"] is False


def test_a_host_with_no_system_device_says_so(demo, new_host):
    demo(*SMALL, "--device=system", prefix=new_host().prefix).fails("system RDMA device")


def test_ctrl_c_leaves_the_workload_whole_and_no_process_behind(demo):
    process = demo(*ENDLESS)
    destination, _ = destination_of(process)
    process.wait_until(lambda: is_receiving(destination), "the first page")
    os.killpg(process.pid, signal.SIGINT)
    result = process.fails("cancel").json
    assert (result["status"], result["source_intact"]) == ("cancelled", True)
    assert has_ended(destination)


@pytest.mark.parametrize("under_way", [False, True])
@pytest.mark.parametrize("victim", ["source", "destination"])
def test_when_one_process_dies_the_other_ends_with_a_line(demo, victim, under_way):
    process = demo(*ENDLESS, "--wait")
    destination, _ = destination_of(process)
    if under_way:
        process.press_enter()
        process.wait_until(lambda: is_receiving(destination), "the first page")
    os.kill(process.pid if victim == "source" else destination, signal.SIGKILL)
    wait_until(lambda: has_ended(destination), "the destination's end")
    if victim == "source":
        process.fails("source process died", status=-signal.SIGKILL)
    else:
        process.popen.stdin.close()
        assert process.fails("destination process died: Killed").json["source_intact"]


def test_the_destination_refuses_a_file(demo, start, verbena, folder):
    _, address = destination_of(demo(*SMALL, "--wait"))
    start(verbena, "send", write_noise(folder / "in", 1), address).fails("regions do not match")


def test_a_pipe_gets_plain_lines(start, verbena):
    process = start(verbena, "demo", *SMALL, "--max-bandwidth=100M").exits()
    assert process.stdout == "" and "Verified" in process.stderr
    assert not re.search("[\r\x1b]", process.stderr)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_progress_bar(start, verbena, no_color):
    screen, terminal = pty.openpty()
    process = start("env", "TERM=xterm", f"NO_COLOR={no_color}", verbena, "demo", *SMALL,
                    "--max-bandwidth=64M", stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:  # Ends in EIO.
        while select.select([reader], [], [], PATIENCE_S)[0]:
            shown += reader.read(4096)
    process.exits()
    assert re.search(rb"round 1 \[=+ *\] +\d+%  [\d.]+ \w+/s", shown), shown
    assert (b"\x1b[32mVerified" in shown) == (not no_color)
