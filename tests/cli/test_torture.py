from harness.torture import count_outcomes


def test_a_few_seeds():
    assert count_outcomes(range(30))["verified at the destination"] > 0
