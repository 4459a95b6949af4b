"""The command under a limit: it names the limit and its value, and no other remedy."""

import re
import subprocess

import pytest

from harness import UNPRIVILEGED

# Root is exempt from this limit, and LeakSanitizer needs a thread.
ONE_THREAD = ["env", "LSAN_OPTIONS=detect_leaks=0", *UNPRIVILEGED, "prlimit", "--nproc=1"]
THREADS = r"ulimit -u\), which is 1$"


@pytest.mark.parametrize("words", [
    "demo --size=1M", "receive 127.0.0.1:0 --output=out", "send in 127.0.0.1:1",
])
def test_no_thread(start, verbena, words):
    result = start(*ONE_THREAD, verbena, *words.split(), "--json").fails(THREADS).json
    assert result["status"] == "failed"


@pytest.mark.parametrize("words", [
    "run --trace=trace -- true", "send --qemu --mode=postcopy in 127.0.0.1:1",
])
def test_no_process(start, verbena, words):
    start(*ONE_THREAD, verbena, *words.split()).fails(THREADS)


def test_the_doctor_without_threads(start, verbena):
    checks = start(*ONE_THREAD, verbena, "doctor", "--json").exits(1).json["checks"]
    remedies = {check["name"]: check["remedy"] for check in checks}
    assert all(re.search(THREADS, remedies[name]) for name in ["direct copy", "trial migration"])


@pytest.mark.parametrize("words", ["keygen file", "run --trace=file -- true"])
def test_a_file_is_cut_short(start, verbena, words):
    # A file for its messages would be cut too.
    command = start("prlimit", "--fsize=1", verbena, *words.split(), stderr=subprocess.PIPE)
    assert command.exits(1).popen.stderr.read().endswith(b"ulimit -f), which is 1 bytes\n")
