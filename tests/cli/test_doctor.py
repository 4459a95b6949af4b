"""`verbena doctor`."""

import shutil

from harness import CONTAINED


def checks_of(doctor):
    checks = {check["name"]: check for check in doctor.json["checks"]}
    assert all(bool(check["remedy"]) != check["ok"] for check in checks.values())
    return checks


def test_a_working_machine(start, verbena):
    assert start(verbena, "doctor").exits().stdout.endswith("Verbena works here.\n")
    checks = checks_of(start(verbena, "doctor", "--json").exits())
    assert "verbena0" in checks["software device"]["detail"] and checks["trial migration"]["ok"]


def test_names_what_a_container_forbids(start, verbena):
    checks = checks_of(start(*CONTAINED, verbena, "doctor", "--json").exits())
    assert not any(checks[name]["ok"] for name in ["direct copy", "userfaultfd", "dirty tracking"])
    assert "seccomp" in checks["userfaultfd"]["remedy"] and checks["trial migration"]["ok"]


def test_fails_without_the_device(start, verbena, folder):
    (folder / "bin").mkdir()
    doctor = start(shutil.copy(verbena, folder / "bin"), "doctor").exits(1)
    assert "FAILED   software device" in doctor.stdout and "remedy: keep" in doctor.stdout


def test_a_result_that_cannot_be_written_is_a_failure(start, verbena):
    with open("/dev/full", "wb") as full:
        start(verbena, "doctor", stdout=full).fails("standard output: No space")
