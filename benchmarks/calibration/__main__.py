"""The tables of docs/calibration.md. An interrupted run resumes."""

import argparse
import sys

from benchmarks.calibration import false_positives, sample_sizes, sbc
from benchmarks.calibration.cache import Runner

TABLES = {
    "Simulation-based calibration": sbc.build_table,
    "95% intervals that exclude zero, with no context": false_positives.build_interval_table,
    "The same, with a compromise effect": false_positives.build_power_table,
    "Searches for a decoy": false_positives.build_decoy_table,
    "Verdicts of analyze": false_positives.build_verdict_table,
    "Power by sample size": sample_sizes.build_table,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--only", nargs="+", default=(), help="studies with a word in their name")
    parser.add_argument(
        "--most", dest="max_seed_count", type=int, help="a limit on each study's seeds"
    )
    parser.add_argument("--fresh", action="store_true", help="discard the cached results")
    parser.add_argument("--jobs", dest="n_jobs", type=int, default=1, help="processes")
    runner, has_passed = Runner(**vars(parser.parse_args())), True
    for title, build_table in TABLES.items():
        if len(table := build_table(runner)):
            text = table.to_string(index=False, na_rep="", float_format="{:.3g}".format)
            print(f"\n{title}\n{text}\n", flush=True)
            has_passed &= "as expected" not in table or table["as expected"].all()
    if not has_passed:
        sys.exit('Calibration failed: see the column "as expected".')


if __name__ == "__main__":
    main()
