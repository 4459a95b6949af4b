"""Turns samples into medians, spreads and ratios."""

import os
import platform
import re
import statistics
from pathlib import Path
from typing import Any

from bench.contenders import Sample
from bench.rows import Row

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


def spread(values: list[float]) -> Json:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def judge(row: Row, samples: dict[str, list[Sample]]) -> Json:
    """`samples` holds the runs of each contender, by name."""
    figures = {
        each.name: spread([sample[row.metric] for sample in samples[each.name]])
        for each in (row.ours, *row.peers)
    }
    ours, peers = figures[row.ours.name], [figures[peer.name] for peer in row.peers]
    ratio = min(peer["median"] for peer in peers) / ours["median"]
    return {
        "work": row.work,
        "metric": row.metric,
        "figures": figures,
        "ratio": ratio,
        "ratio_of_minima": min(peer["min"] for peer in peers) / ours["min"],
        "goal": row.goal,
        "met": row.goal is None or ratio >= row.goal,
    }


def table(name: str, result: Json) -> str:
    lines = [f"{name}: {result['work']}",
             f"  {result['metric']:28}{'median':>10}{'min':>10}{'max':>10}"]
    for contender, figure in result["figures"].items():
        lines.append(f"  {contender:28}" + "".join(f"{value:10.1f}" for value in figure.values()))
    verdict = (f"  {result['ratio']:.2f} times the best peer by medians, "
               f"{result['ratio_of_minima']:.2f} by minima")
    if result["goal"]:
        verdict += f"; the goal of {result['goal']} is {'met' if result['met'] else 'MISSED'}"
    return "\n".join([*lines, verdict])
