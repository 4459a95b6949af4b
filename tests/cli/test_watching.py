"""`--progress` and `--report`."""

import json
import math
import re
import signal
from decimal import Decimal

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


def test_the_charts_have_round_ticks_and_natural_units(start, verbena, folder, userfaultfd):
    start(verbena, *SLOW, "--dirty-rate=1G", "--report=page.html").exits()
    page = (folder / "page.html").read_text()
    charts = dict(re.findall(r"<h2>(\w+).*?</h2>(.*)", page))

    def step_of(chart, anchor, units):
        zero, *ticks = re.findall(rf'text-anchor="{anchor}">([^<]*)', charts[chart])
        numbers, names = zip(*(tick.partition(" ")[::2] for tick in ticks))
        assert zero == "0" and len(set(names)) == 1 and names[0] in units and len(ticks) <= 6
        step = Decimal(numbers[0])
        assert [Decimal(it) for it in numbers] == [step * (n + 1) for n in range(len(ticks))]
        return step

    assert math.log2(step_of("Throughput", "end", ["KiB/s", "MiB/s", "GiB/s"])).is_integer()
    assert step_of("Dirty", "end", ["MiB"]) == 4
    for step in step_of("Throughput", "middle", ["ms", "s"]), step_of("Fault", "end", [""]):
        assert str(step).strip("0.") in ("1", "2", "5")
    assert re.findall(r'"middle">([^<]*)', charts["Fault"])[:2] == ["1 µs", "10 µs"]
    assert not re.search(r"under 0\.|\d\.\d{3}", re.sub(r"<[^>]*>", " ", page))
    assert all(float(top) >= 12 for top in re.findall(r'<rect[^>]* y="([^"]*)"', page))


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
