"""Migrations that run out of descriptors, threads or address space."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.torture import IS_SANITIZED, LIMITS, Ordeal, migrate

KEY = {"VERBENA_TEST_KEY": "verbena-key-1:" + "5a" * 32}
SPARE = {"descriptors": [*range(0, 60, 2), 200], "threads": [*range(0, 16), 100],
         "mib": [*range(1, 160, 12), 8000]}
RIGHT = {"verified at the destination", "running and verified at the source",
         "too little to listen with"}


# The sanitizers need all three themselves, and die without.
@pytest.mark.parametrize("limit", [] if IS_SANITIZED else LIMITS)
@pytest.mark.parametrize("end", [0, 1], ids=["destination", "source"])
def test_postcopy_completes_or_fails_before_the_commit_and_names_the_limit(userfaultfd, limit, end):
    def migrate_with(spare):
        words = [[], []]
        words[end] = [f"{limit}={spare}"]
        ordeal = Ordeal(KEY, ["", ""], "postcopy", words=words, timeout_ms=2000)
        outcome = migrate(ordeal)
        assert outcome in RIGHT, ordeal
        if outcome != "verified at the destination":
            said = str(ordeal.reports) + str(ordeal.logs)
            # A receiver whose device could not take the connection never hears of it.
            named = rf"{LIMITS[limit]}\), which is \d+|the receiver's limits"
            assert re.search(named, said), ordeal
        return outcome

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(migrate_with, SPARE[limit]))
    assert outcomes[0] != outcomes[-1] == "verified at the destination"


@pytest.mark.parametrize("link", [{}, {"VERBENA_LINK": "tcp"}], ids=["local", "tcp"])
def test_a_shortage_after_the_commit_is_waited_out_and_named(userfaultfd, link):
    # Longer than a peer on this host that seems to have died is waited for.
    ordeal = Ordeal(link, ["cut,on=read,nth=2,times=1", ""], "postcopy",
                    words=[["squeeze=2500"], []], timeout_ms=20_000)
    assert migrate(ordeal) == "verified at the destination"
    assert "ulimit -n), which is 3" in ordeal.logs[0]


def test_one_that_lasts_is_not_blamed_on_the_source(userfaultfd):
    ordeal = Ordeal({}, ["cut,on=read,nth=2,times=1", ""], "postcopy",
                    words=[["squeeze=2500"], []], timeout_ms=1000)
    assert migrate(ordeal) == "in doubt, source whole"
    assert re.match("this host has failed.*ulimit -n", ordeal.reports[0]["error"])
    assert re.search(r"giving up on \d+ missing pages", ordeal.logs[0])
