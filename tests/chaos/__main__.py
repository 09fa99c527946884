"""`make chaos`: real daemons under a mixed load, with kills, pauses and partitions."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests.chaos import checks
from tests.chaos.hosts import running_site
from tests.chaos.run import Run


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--journal", choices=("postgresql", "sqlite"), default="postgresql")
    options = parser.parse_args()
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be above 0")
    return options


def print_counts(run):
    done = sum((user.counts for user in run.users.values()), Counter())
    done["acknowledged jobs"] = sum(len(user.jobs) for user in run.users.values())
    for title, counts in (("Faults", run.faults), ("Rounds of work, checked", run.rounds), ("In all", done)):
        print(f"\n{title}")
        for name, number in sorted(counts.items()):
            print(f"{number:9,}  {name}")
    print()
    for name, trend in run.trends.items():
        print(f"{name}: {trend}{' (too short to judge)' if trend.seconds < checks.SHORTEST_LIFE else ''}")


def interrupt(*_):
    """Only once, so that the clean-up is not interrupted too."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main():
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    for name in [name for name in os.environ if name.startswith("SLOTYARD_")]:
        del os.environ[name]
    directory = Path(tempfile.mkdtemp(prefix="slotyard-chaos-"))
    again = f"make chaos MINUTES={options.minutes:g} SEED={options.seed} JOURNAL={options.journal}"
    print(f"{again}\nlogs: {directory}")
    try:
        with running_site(directory, options.journal) as site:
            run = Run(site, options.seed, options.minutes * 60)
            run.perform()
    except KeyboardInterrupt:
        # Users' threads would go on making files there, and only an exec ends them.
        os.execvp("sh", ["sh", "-c", 'rm -rf "$0"; exit 130', directory])
    except pytest.skip.Exception as lack:
        shutil.rmtree(directory)
        print(f"error: a chaos run {lack}", file=sys.stderr)
        return 2
    print_counts(run)
    if run.problems:
        print("\nFAILED", *run.problems, f"\nThe logs are in {directory}. The same faults: {again}", sep="\n")
        return 1
    shutil.rmtree(directory)
    print("\nPASSED")
    return 0


if __name__ == "__main__":
    status = main()
    # Users' threads and Executors would wait for a cluster that is gone.
    os._exit(status)
