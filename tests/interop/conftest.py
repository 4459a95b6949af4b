"""Fetches current releases for `./dev interop`, and ends it with a table of its checks."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def conda():
    """Installs packages where any user can run them, and returns their prefix."""
    assert shutil.which("micromamba"), "install micromamba, which fetches the current stacks"
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)

        def install(*packages):
            prefix = Path(name, packages[0])
            if not prefix.exists():
                subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "--override-channels",
                                "-c", "conda-forge", *packages, "ucx", "rdma-core"],
                               check=True, timeout=1800, stdout=subprocess.DEVNULL)
            return prefix

        yield install


@pytest.fixture
def current(conda):
    return conda("openmpi")


@pytest.fixture
def note(record_property):
    """Adds a remark, such as a measured figure, to this check's row."""
    return lambda text: record_property("note", text)


def pytest_terminal_summary(terminalreporter):
    verdicts = {"passed": "pass", "skipped": "skip", "failed": "FAIL", "error": "FAIL"}
    rows = [(report, verdict) for outcome, verdict in verdicts.items()
            for report in terminalreporter.stats.get(outcome, []) if "::" in report.nodeid]
    terminalreporter.section("interoperability")
    for report, verdict in sorted(rows, key=lambda row: (row[0].location[:2], row[0].nodeid)):
        check = report.nodeid.partition("::test_")[2].replace("[", ": ", 1).removesuffix("]")
        notes = "; ".join(text for _, text in report.user_properties)
        terminalreporter.line(f"{verdict}  {report.duration:5.1f} s  {check:60}  {notes}".rstrip(),
                              red=verdict == "FAIL")
