"""Migrates live workloads under random faults and signals, all chosen by one seed."""

import collections
import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from harness import BUILD, kernel
from harness.process import Process

PEER = BUILD / "tests" / "live_peer"
RESTLESS_PEER = BUILD / "tests" / "restless_peer"
TIMEOUT_MS = 700
HABITS = ["shared", "direct", "fixed", "discards", "mprotect", "signals"]
# A sanitizer maps terabytes, and dies where the product would get an error.
IS_SANITIZED = "VERBENA_SANITIZER_RUNTIME" in os.environ
LIMITS = {"descriptors": "ulimit -n", "threads": "ulimit -u", "mib": "ulimit -v"}


def random_fault(dice):
    when = dice.choice([f"nth={dice.randint(1, 25)}", f"p={dice.choice([0.01, 0.05])}",
                        f"after={dice.randint(1, 150)}ms"])
    times = f"times={dice.choice([1, 1, 2, 20])}"
    length = f"for={dice.choice([5, 50, 300, 2000])}ms"
    status = dice.choice(["retry-exc-err", "rem-access-err", "loc-prot-err", "fatal-err"])
    return dice.choice([
        f"cut,{when},{times}", f"cut,{when},{times}", f"cut,on=send,{when},{times}",
        f"silence,{when},{length},{times}", f"port-down,{when},{length},{times}",
        f"fail={status},{when},{times}", f"fail=loc-len-err,on=recv,{when},{times}",
        f"rnr,{when},{times}", "delay=2ms", "jitter=10ms", "bandwidth=30M", "late-completion=5ms",
        f"reg-fail,nth={dice.randint(1, 12)}", f"reject,nth={dice.randint(1, 8)}",
        f"unreachable,nth={dice.randint(1, 8)}", f"connect-timeout=200ms,nth={dice.randint(1, 8)}",
        "no-timewait", "memlock=8M",
    ])


def times_of(event, process):
    return [int(stamp) for stamp in re.findall(rf"^{event} (\d+)$", process.stderr, re.MULTILINE)]


def report_of(process, was_killed):
    """Nothing, if it was killed before it could give one."""
    process.popen.wait(60)
    assert not re.search(r"Sanitizer|runtime error:", process.stderr)
    assert process.popen.returncode in (0, 1) or was_killed, "it crashed"
    has_reported = process.stdout.endswith("\n")
    assert has_reported or was_killed, "it ended without a report"
    return process.json if has_reported else None


def judge(source, target, sent, received):
    runs, stops = times_of("runs", source), times_of("stops", source)
    arrival = times_of("runs", target)
    source_runs = len(runs) > len(stops)
    assert not arrival or (not source_runs and stops[-1] < arrival[0]), "two copies ran"
    assert sent is None or sent["source_intact"], "the source's memory is wrong"
    if sent:
        assert source_runs == (sent["status"] == "failed"), "the source's report is untrue"
        if sent["status"] == "completed":
            assert received is None or received["status"] == "completed"
    if received and received["status"] == "completed":
        assert received["verified"] and arrival, "a byte is wrong"
        return "verified at the destination"
    if received:
        assert bool(arrival) == (received["pages"]["missing"] > 0), "the report is untrue"
    if sent is None:
        return "source lost in postcopy" if arrival else "source killed before the handover"
    return {"failed": "running and verified at the source", "in-doubt": "in doubt, source whole",
            "completed": "destination killed after the move"}[sent["status"]]


@dataclass
class Ordeal:
    settings: dict
    faults: list  # The destination's, and the source's.
    mode: str = "precopy"
    harm: signal.Signals = None
    victim: int = 0
    delay: float = 0
    stop: float = 0
    seed: int = 0
    words: list = None  # For the restless workload, at each end; otherwise it is the demo's.
    timeout_ms: int = TIMEOUT_MS
    reports: list = field(default_factory=list)  # What the two ends said, afterwards.
    logs: list = field(default_factory=list)

    def command(self, role, address):
        if self.words is None:
            return [PEER, role, self.mode, address, "never", 8, self.timeout_ms,
                    200 if self.mode == "auto" else 8]
        return [RESTLESS_PEER, role, self.mode, address, self.timeout_ms, self.seed,
                *self.words[role == "send"]]


def random_words(dice):
    habits = [habit for habit in HABITS if dice.random() < 0.5]
    words = [habits, habits + ["verify"] * (dice.random() < 0.2)]
    if dice.random() < 0.3 and not IS_SANITIZED:
        limit = dice.choice([f"descriptors={dice.randint(4, 45)}", f"threads={dice.randint(0, 14)}",
                             f"mib={dice.randint(8, 400)}", f"squeeze={dice.choice([20, 300])}"])
        end = 0 if limit.startswith("squeeze") else dice.randrange(2)
        words[end] = [*words[end], limit]
    return words


def random_ordeal(seed):
    dice = random.Random(seed)
    mode = dice.choice(["precopy", "postcopy", "auto"])
    link = dice.choice([{}, {"VERBENA_LINK": "tcp"}, {"VERBENA_DIRECT_COPY": "off"}])
    faults = [";".join(random_fault(dice) for _ in range(dice.randint(0, 2))) for _ in range(2)]
    harm = dice.choice([None, None, None, signal.SIGKILL, signal.SIGSTOP])
    ordeal = Ordeal(link | {"VERBENA_SEED": str(seed)}, faults, mode, harm, dice.randrange(2),
                    dice.uniform(0, 0.2), dice.choice([0.05, 0.5, 2]))
    if dice.random() < 0.5:
        ordeal.settings["VERBENA_TEST_KEY"] = "verbena-key-1:" + dice.randbytes(32).hex()
    if dice.random() < 0.5 and kernel.has_feature(kernel.ASYNCHRONOUS_PROTECTION):
        ordeal.seed, ordeal.words = seed, random_words(dice)
    return ordeal


def judge_shortages(ordeal):
    """An end that blames a limit must name the one that it was given, and no other remedy."""
    for report in ordeal.reports if ordeal.words else []:
        error = (report or {}).get("error") or ""
        assert not re.search("reinstall|seccomp|ulimit -l", error) or "memlock" in str(
            ordeal.faults) or "reg-fail" in str(ordeal.faults), "the remedy is wrong"
        given = {word.partition("=")[0].replace("squeeze", "descriptors")
                 for end in ordeal.words for word in end}
        assert all(name in given for name, flag in LIMITS.items() if flag in error), "no such limit"


def migrate(ordeal):
    """Returns the outcome, or fails."""
    ends = []

    def begin(role, address):
        settings = ordeal.settings | {"VERBENA_FAULTS": ordeal.faults[len(ends)]}
        ends.append(Process(ordeal.command(role, address), env=os.environ | settings))
        return ends[-1]

    try:
        target = begin("receive", "127.0.0.1:0")
        target.wait_until(lambda: "listening on" in target.stderr or target.stdout, "listening")
        if "listening on" not in target.stderr:
            ordeal.reports = [report_of(target, False), None]
            judge_shortages(ordeal)
            return "too little to listen with"
        source = begin("send", target.says(r"listening on (\S+)\n")[1])
        source.says("runs")
        victim = ends[ordeal.victim]
        if ordeal.harm:
            time.sleep(ordeal.delay)
            victim.signal(ordeal.harm)
        if ordeal.harm == signal.SIGSTOP:
            time.sleep(ordeal.stop)
            victim.signal(signal.SIGCONT)
        killed = victim if ordeal.harm == signal.SIGKILL else None
        sent = report_of(source, source is killed)
        if "placing" not in target.stderr:  # It may wait for its sender for ever.
            target.signal(signal.SIGKILL)
            killed = target
        ordeal.reports = [report_of(target, target is killed), sent]
        ordeal.logs = [target.stderr, source.stderr]
        judge_shortages(ordeal)
        return judge(source, target, sent, ordeal.reports[0])
    except Exception as error:
        raise AssertionError(f"{error}\n{ordeal}\n" + "\n".join(map(repr, ends))) from None
    finally:
        for end in ends:
            end.close()


def count_outcomes(seeds):
    with ThreadPoolExecutor(3 * os.cpu_count()) as pool:  # Most of a run is waiting.
        return collections.Counter(pool.map(migrate, map(random_ordeal, seeds)))
