"""Time Verbena and its peers in turn. Exits 1 if a run fails or a goal is missed."""

import argparse
import fnmatch
import json
import sys
from pathlib import Path

from bench import chart, results
from bench.contenders import ROOT, RunFailed, Sample
from bench.row import Row
from bench.rows import ROWS


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:28}{row.work}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__,
                                     epilog=f"rows:\n{listing}",
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW",
                        help="rows, or patterns such as 'tcp-*' (all)")
    parser.add_argument("--runs", type=int, default=7, help="runs of each contender (7)")
    parser.add_argument("--size", type=int, default=2048, metavar="MIB", help="memory moved (2048)")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "bench.json",
                        metavar="FILE", help="the JSON, with the chart beside it"
                                             " (build/bench.json)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if not fnmatch.filter(ROWS, name)]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if arguments.runs < 1 or not 8 <= arguments.size <= 3072:
        parser.error("--runs must be at least 1, and --size between 8 and 3072")
    if not arguments.output.parent.is_dir():
        parser.error(f"there is no folder {arguments.output.parent}")
    return arguments


def interleave(rows: list[Row], runs: int, size_mib: int) -> dict[str, list[Sample]]:
    """Each turn starts one contender later, so that none always follows the same other."""
    everyone = {each.name: each for row in rows for each in row.contenders}
    wanted = dict.fromkeys(everyone, runs) | {
        row.ours.name: max(runs, row.must_hold_in[1]) for row in rows if row.must_hold_in}
    samples: dict[str, list[Sample]] = {name: [] for name in everyone}
    for turn in range(max(wanted.values())):
        contenders = [each for name, each in everyone.items() if turn < wanted[name]]
        first = turn % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            try:
                sample = contender.run(size_mib)
            except RunFailed as failure:
                sys.exit(f"bench: {contender.name} failed: {failure}")
            samples[contender.name].append(sample)
            figures = ", ".join(f"{metric} {value:g}" for metric, value in sample.items())
            print(f"run {turn + 1}: {contender.name}: {figures}", file=sys.stderr)
    return samples


def main() -> int:
    arguments = parse_arguments()
    rows = {name: ROWS[name] for pattern in arguments.rows or ["*"]
            for name in fnmatch.filter(ROWS, pattern)}
    samples = interleave(list(rows.values()), arguments.runs, arguments.size)
    judged = {name: results.judge(row, samples) for name, row in rows.items()}

    machine = results.machine()
    print("\n{cpu}, {cores} cores, {memory_gib} GiB, Linux {kernel}".format(**machine))
    print(f"{arguments.size} MiB, {arguments.runs} runs of each; the typical figure is the "
          "median,\nand a ratio is the median of those of the paired runs")
    for name, result in judged.items():
        print("\n" + results.table(name, result))
    record = {"version": results.FORMAT_VERSION, "machine": machine, "size_mib": arguments.size,
              "rows": judged, "samples": samples}
    arguments.output.write_text(json.dumps(record, indent=2) + "\n")
    picture = arguments.output.with_suffix(".svg")
    picture.write_text(chart.draw(judged, machine, arguments.size))
    print(f"\nEvery sample is in {arguments.output}, and the chart in {picture}")
    return 0 if all(result["met"] for result in judged.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
