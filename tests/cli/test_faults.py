"""`verbena run` with --fault, --check and --trace, on Debian's own programs."""

import collections
import json
import os
import re
import signal

import pytest

from harness import BUILD
from harness.process import free_port, wait_until

EXAMPLE = BUILD / "examples" / "assumes_order"
DEMO = ["demo", "--size=32M", "--dirty-set=1M"]


def rping(start, run, *client_options, server_options=()):
    where = ["-a", "127.0.0.1", "-p", free_port(), "-C", 10]
    server = start(*run, *server_options, "--", "rping", "-s", *where)
    server.listens(where[3])
    return server, start(*run, *client_options, "--", "rping", "-c", "-V", "-v", *where)


def unclosed(trace):
    return json.loads(trace.read_text().removesuffix(",\n") + "]")


def test_a_limit_on_file_size_is_named_and_raises_no_signal(start, run):
    where = ["-a", "127.0.0.1", "-p", free_port(), "-C", 1]
    start(*run, "--", "rping", "-s", *where).listens(where[3])
    client = start(*run, "--check", "--", "prlimit", "--fsize=65536", "rping", "-c", *where)
    # After this, rping waits for its own thread for ever.
    client.says("rdma_connect: File too large")
    assert "ulimit -f), which is 65536 bytes" in client.stderr


def test_a_mistyped_fault_is_refused_before_the_command_starts(start, run, folder):
    start(*run, "--fault", "delay=1ms", "--fault", "cut,nht=3", "--", "touch",
          "started").fails("'nht' is no condition; choose from on, qp, nth", status=2)
    assert not (folder / "started").exists()


def test_ends_as_the_command_does(start, run):
    faulty = [*run, "--fault=cut", "--"]
    assert re.fullmatch(r".*--seed \d+\n.*'cut' never fired\n",
                        start(*faulty, "sh", "-c", "exit 42").exits(42).stderr)
    start(*faulty, "./absent").fails("cannot run", status=127)
    sleeper = start(*faulty, "sh", "-c", "echo ready >&2; exec sleep 100")
    sleeper.says("ready")
    sleeper.signal(signal.SIGTERM)
    sleeper.exits(-signal.SIGTERM)


def test_the_seed_can_come_from_the_environment(start, run):
    start("env", "VERBENA_SEED=7", *run, "--fault=cut", "--", "true").exits().says("--seed 7\n")
    start("env", "VERBENA_SEED=7", *run, "--fault=cut", "--seed=8", "--", "true").says("--seed 8\n")
    start("env", "VERBENA_SEED=x", *run, "--fault=cut", "--", "true").fails("VERBENA_SEED: 'x'")


def test_a_hang_up_reaches_the_command(start, run):
    master, terminal = os.openpty()
    sleeper = start("sh", "-c", 'exec "$@" < "$0"', os.ttyname(terminal), *run, "--fault=cut", "--",
                    "sh", "-c", "echo ready >&2; exec sleep 100")
    sleeper.says("ready")
    os.close(terminal), os.close(master)
    sleeper.exits(-signal.SIGHUP, patience=20)


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_rping_meets_a_cut_link_at_the_same_ping(start, run, link):
    for _ in range(3):
        server, client = rping(start, run, "--link", link, "--fault=cut,nth=7", "--check")
        client.popen.wait(60), server.popen.wait(60)
        assert client.stdout.count("ping data") == 3  # Each takes two SENDs.
        assert "cq completion failed status 12" in client.stderr
        assert "RETRY_EXC_ERR: a fault has cut the link" in client.stderr
        assert "never fired" not in client.stderr


def test_qemu_keeps_its_guest_when_the_link_is_cut(launch, incoming, monkeypatch, capfd):
    address = incoming().address
    monkeypatch.setenv("VERBENA_FAULTS", "cut,on=write,nth=9")
    source = launch("source")
    source.boot()
    source.configure([])
    source.qmp("migrate", {"uri": address})
    assert source.wait_for_migration()["status"] == "failed" and source.is_intact()
    assert "fires at operation 9 of queue pair 1, a WRITE" in capfd.readouterr().err


def test_late_completions_find_the_examples_bug(start, run):
    assert "3 squared is 9" in start(*run, "--", EXAMPLE).exits().stdout
    for _ in range(5):
        late = start(*run, "--fault=late-completion=10s,qp=1", "--", EXAMPLE)
        late.exits(1).says("should complete")


@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
def test_the_engine_takes_late_completions(start, run, verbena, mode):
    demo = start(*run, "--fault=late-completion=5ms,on=send+read", "--", verbena, *DEMO,
                 f"--mode={mode}").exits()
    assert "fires" in demo.stderr


def test_check_has_nothing_against_correct_programs(start, run, verbena):
    programs = [*rping(start, run, "--check", server_options=["--check"]),
                start(*run, "--check", "--", verbena, *DEMO), start(*run, "--check", "--", EXAMPLE),
                start(*run, "--check", "--", "ibv_devinfo", "-v")]
    for program in programs:
        assert "check:" not in program.exits().stderr


def test_trace_shows_a_late_completion_after_its_reply(start, run, folder):
    server, client = rping(start, run, "--trace=trace.json", "--fault=late-completion=10s,nth=1")
    client.exits(), server.exits()
    names = [event["name"] for event in json.loads((folder / "trace.json").read_text())]
    assert names.index("receive") < names.index("late completion")


def test_trace_has_every_process(start, run, verbena, folder):
    start(*run, "--trace=trace.json", "--fault=delay=1ms,nth=2", "--", verbena, *DEMO).exits()
    events = json.loads((folder / "trace.json").read_text())
    assert len({event["pid"] for event in events if event["name"] == "process_name"}) == 2
    names = {event["name"] for event in events}
    assert {"connect", "RDMA_CM_EVENT_ESTABLISHED", "RTS", "receive", "delay=1ms,nth=2"} <= names
    spans = collections.defaultdict(list)
    for event in events:
        if "id2" in event:
            spans[event["pid"], event["id2"]["local"], event["name"]].append(event["ph"])
    assert any(name.endswith("READ") for _, _, name in spans)
    assert all(phases in (["b", "e"], ["b"]) for phases in spans.values())


def test_trace_goes_on_for_a_process_that_outlives_the_command(start, run, folder):
    trace, port = folder / "trace.json", free_port()
    pingpong = ["ibv_rc_pingpong", "-g", 0, "-p", port, "-n", 1]
    shell = start(*run, f"--trace={trace}", "--", "sh", "-c",
                  '(timeout 60 "$@"; echo over >&2) & read line', "sh", *pingpong)
    shell.listens(port)
    shell.press_enter()
    shell.exits()
    start(*run, "--", *pingpong, "127.0.0.1").exits()
    wait_until(lambda: "over" in shell.stderr, "the server's end")
    assert "RTS" in {event["name"] for event in unclosed(trace)}


def test_the_variable_adds_to_a_trace_that_was_closed(start, run, folder):
    start(*run, "--trace=trace.json", "--", EXAMPLE).exits()
    start("env", "VERBENA_TRACE=trace.json", *run, "--", EXAMPLE).exits()
    assert [event["name"] for event in unclosed(folder / "trace.json")].count("connect") == 2


def test_trace_that_cannot_be_written(start, run):
    start(*run, "--trace=absent/trace.json", "--", "true").fails("cannot write absent/trace.json")
