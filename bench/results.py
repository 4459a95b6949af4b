"""Turns samples into medians, spreads and ratios."""

import math
import os
import platform
import re
import statistics
from pathlib import Path
from typing import Any

from bench.contenders import Contender, Sample
from bench.row import Row

Json = dict[str, Any]
FORMAT_VERSION = 1


def machine() -> Json:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30),
        "kernel": platform.release(),
    }


def judge(row: Row, samples: dict[str, list[Sample]]) -> Json:
    """`samples` holds the runs of each contender, by name."""
    is_rate = row.metric.endswith(("gb_s", "million_s"))
    peers_metric = row.peers_metric or row.metric

    def spread(contender: Contender, metric: str) -> Json:
        runs = [sample[metric] for sample in samples[contender.name]]
        values = sorted(runs, reverse=is_rate)
        typical = statistics.median(values)
        if row.must_hold_in:
            good, all_runs = row.must_hold_in
            typical = values[math.ceil(len(values) * good / all_runs) - 1]
        return {"name": contender.name, "metric": metric, "typical": typical, "best": values[0],
                "worst": values[-1], "runs": runs}

    def lead(value: float, other: float) -> float:
        return value / other if is_rate else other / value

    def paired_lead(figure: Json, other: Json) -> float:
        """The runs of one turn met the same load, so their ratio is steadier than either."""
        if row.must_hold_in:
            return lead(figure["typical"], other["typical"])
        return statistics.median(map(lead, figure["runs"], other["runs"]))

    ours = spread(row.ours, row.metric)
    peers = [spread(peer, peers_metric) for peer in row.peers]
    peer = min(peers, key=lambda each: paired_lead(ours, each))
    limit = spread(row.limit, row.metric) if row.limit else None
    ratio = paired_lead(ours, peer)
    share_of_limit = paired_lead(ours, limit) if limit else 0
    return {
        "work": row.work,
        "ours": ours,
        "peer": peer,
        "other_peers": [each for each in peers if each is not peer],
        "limit": limit,
        "ratio": ratio,
        "ratio_of_best_runs": min(lead(ours["best"], each["best"]) for each in peers),
        "ratio_of_limit": limit and paired_lead(limit, peer),
        "share_of_limit": limit and share_of_limit,
        "goal": row.goal,
        "near_limit": row.near_limit,
        "met": (row.goal is None or ratio >= row.goal
                or (row.near_limit is not None and share_of_limit >= row.near_limit)),
    }


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(name: str, result: Json) -> str:
    lines = [f"{name}: {result['work']}", f"  {'':48}{'typical':>9}{'best':>9}{'worst':>9}"]
    limits = [result["limit"]] if result["limit"] else []
    for figure in [result["ours"], result["peer"], *result["other_peers"], *limits]:
        values = "".join(f"{number(figure[each]):>9}" for each in ["typical", "best", "worst"])
        lines.append(f"  {figure['name']:34}{figure['metric']:14}{values}")
    verdict = f"  ratio {result['ratio']:.2f}, {result['ratio_of_best_runs']:.2f} by the best runs"
    if result["limit"]:
        verdict += (f", {result['ratio_of_limit']:.2f} at the limit, whose speed it reaches to "
                    f"{result['share_of_limit']:.0%}")
    if result["goal"]:
        other_way = f", or {result['near_limit']:.0%} of that," if result["near_limit"] else ""
        verdict += (f"; the goal of {result['goal']:.3g}{other_way} is "
                    f"{'met' if result['met'] else 'MISSED'}")
    return "\n".join([*lines, verdict])
