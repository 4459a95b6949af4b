import pytest

from harness import kernel
from harness.torture import HABITS, Ordeal, count_outcomes, migrate


def test_a_few_seeds():
    assert count_outcomes(range(30))["verified at the destination"] > 0


@pytest.mark.parametrize("mode", ["precopy", "postcopy", "auto"])
@pytest.mark.parametrize("habits", [HABITS, HABITS[1:]], ids=["shared", "private"])
def test_every_habit_at_once(mode, habits):
    if not kernel.has_feature(kernel.ASYNCHRONOUS_PROTECTION):
        pytest.skip("the kernel lacks asynchronous write protection")
    ordeal = Ordeal({}, ["", ""], mode, words=[habits, habits], timeout_ms=20_000)
    assert migrate(ordeal) == "verified at the destination"


@pytest.mark.parametrize("key", [{}, {"VERBENA_TEST_KEY": "verbena-key-1:" + "5a" * 32}])
@pytest.mark.parametrize("victim", [0, 1])
def test_each_early_registration_may_fail(key, victim):
    for nth in range(1, 9):
        faults = ["", ""]
        faults[victim] = f"reg-fail,nth={nth}"
        migrate(Ordeal(settings=key, faults=faults))
