"""`--progress` and `--report`."""

import json
import re
import signal

from harness import MIB
from harness.files import write_noise

SLOW = ["demo", "--size=16M", "--dirty-set=8M", "--max-bandwidth=40M"]


def test_progress_as_json_is_a_line_for_each_update(start, verbena):
    demo = start(verbena, *SLOW, "--dirty-rate=1M", "--progress=json", "--json").exits()
    *updates, last = (json.loads(line) for line in demo.stderr.splitlines() if line[0] == "{")
    assert updates and updates[0]["phase"] == "precopy" and updates[0]["round_size"] == 16 * MIB
    assert [it["payload"] for it in updates] == sorted(it["payload"] for it in updates)
    assert (last["phase"], last["status"]) == ("ended", "completed")
    assert last["payload"] == demo.json["bytes"]["payload"]


def test_the_page_has_every_chart_and_needs_nothing_else(start, verbena, folder, userfaultfd):
    result = start(verbena, *SLOW, "--dirty-rate=1G", "--report=page.html", "--json").exits().json
    page = (folder / "page.html").read_text()
    charts = dict(re.findall(r"<h2>(\w+).*?</h2>(.*)", page))
    assert list(charts) == ["Phases", "Throughput", "Dirty", "Fault"]
    assert charts["Dirty"].count("<rect") == result["rounds"]
    assert charts["Fault"].count("<rect") == len(result["fault_us"]["histogram"]) > 0
    assert "<rect" in charts["Throughput"] and "handover" in charts["Phases"]
    assert not re.search(r"<script|src=|href=|url\(|\bnan\b|\binf\b", page)


def test_a_failure_gets_a_page_in_which_text_stays_text(start, verbena, folder):
    start(verbena, "send", "<b>&", "127.0.0.1:1", "--report=page.html").fails("cannot send")
    assert "cannot send &#60;b&#62;&#38;" in (folder / "page.html").read_text()


def test_a_page_that_cannot_be_written_is_refused_at_the_start(start, verbena):
    assert "fills" not in start(verbena, "demo", "--report=no/page.html").fails("no/page").stderr


def test_ctrl_c_says_who_has_the_file(start, verbena, receive, folder):
    receiver = receive("out")
    sender = start(verbena, "send", write_noise(folder / "in", MIB), receiver.address,
                   "--max-bandwidth=10K")
    receiver.says("using device")
    sender.signal(signal.SIGINT)
    sender.fails("cancelled").says("still whole here")
    receiver.fails("cancelled").says("Nothing was written to out")


def test_ctrl_c_in_postcopy_says_why_it_goes_on(start, verbena, userfaultfd):
    demo = start(verbena, "demo", "--size=16M", "--dirty-set=0", "--max-bandwidth=8M",
                 "--mode=postcopy", "--progress=json")
    demo.says('"phase":"postcopy"')
    demo.signal(signal.SIGINT)
    assert demo.exits().stderr.count("another Ctrl-C ends this process and loses it") == 1
