import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import calibration
from benchmarks.calibration import breaking, handicap


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=calibration.__doc__)
    constants = parser.add_subparsers(dest="constants", required=True)
    backfill = constants.add_parser("backfill", description=handicap.__doc__)
    backfill.add_argument("swf", nargs="*", type=Path, help="real logs to use beside the generated ones")
    constants.add_parser("packing", description=breaking.__doc__)
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        chosen = handicap.choose(pool, arguments.swf) if "swf" in arguments else breaking.choose(pool)
    print("chosen:", chosen)


if __name__ == "__main__":
    main()
