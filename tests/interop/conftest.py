"""Ends `./dev interop` with a table of its checks."""

import pytest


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
