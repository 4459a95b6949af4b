import pytest

from harness.torture import Ordeal, count_outcomes, migrate


def test_a_few_seeds():
    assert count_outcomes(range(30))["verified at the destination"] > 0


@pytest.mark.parametrize("key", [{}, {"VERBENA_TEST_KEY": "verbena-key-1:" + "5a" * 32}])
@pytest.mark.parametrize("victim", [0, 1])
def test_each_early_registration_may_fail(key, victim):
    for nth in range(1, 9):
        faults = ["", ""]
        faults[victim] = f"reg-fail,nth={nth}"
        migrate(Ordeal(settings=key, faults=faults))
