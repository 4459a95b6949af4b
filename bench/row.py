"""What a comparison consists of."""

from dataclasses import dataclass

from bench.contenders import Contender, Sample


@dataclass(frozen=True)
class Row:
    work: str
    ours: Contender
    peers: tuple[Contender, ...]  # We are held against the best of these.
    goal: float | None = None  # The least ratio that the project aims for; above 1 we are ahead.
    metric: str = "total_ms"  # Lower is better, except for rates, which end in "_s".
    peers_metric: str | None = None  # If it has another name there.
    limit: Contender | None = None  # What the machine allows with no protocol.
    near_limit: float | None = None  # It also meets its goal with this share of the limit's speed.
    # Instead of the paired runs, compares the best so many of so many runs: (19, 20).
    must_hold_in: tuple[int, int] | None = None

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (self.ours, *self.peers, *([self.limit] if self.limit else []))


@dataclass(frozen=True)
class Setting:
    """Stands in for a peer where the goal is a number."""

    name: str
    metric: str
    value: float

    def run(self, size_mib: int) -> Sample:
        return {self.metric: self.value}
