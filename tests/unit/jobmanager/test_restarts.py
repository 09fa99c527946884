import random
from dataclasses import replace

from jobmanager.execution.restarts import ExponentialDelay, FailureRate, FixedDelay, Restarts

BACKOFF = ExponentialDelay(initial=1, most=60, multiplier=2, jitter=0, reset=3600, attempts=None)


def delays(policy, times, seed=0):
    return list(map(Restarts(policy, seed).after_failure, times))


def test_no_attempts_means_no_restart():
    for policy in (FixedDelay(0, 1), FailureRate(0, 60, 1), replace(BACKOFF, attempts=0)):
        assert delays(policy, [5]) == [None]


def test_a_fixed_count_never_resets():
    assert delays(FixedDelay(2, 0), [0, 1e6, 2e6]) == [0, 0, None]


def test_a_rate_counts_the_failures_within_the_interval_ends_included():
    for seed in range(100):
        chance = random.Random(seed)
        tenths, most, interval = (
            sorted(chance.choices(range(200), k=15)),
            chance.randint(1, 4),
            chance.randint(0, 40),
        )

        found = delays(FailureRate(most, interval / 10, 3), [12345 + at / 10 for at in tenths])

        within = [sum(at - each <= interval for each in tenths[: n + 1]) for n, at in enumerate(tenths)]
        assert found == [3 if count <= most else None for count in within], seed


def test_failures_before_a_planned_restart_cost_no_attempt_and_a_long_run_gives_all_back():
    policy = replace(BACKOFF, attempts=2)

    assert delays(policy, [0, 0.25, 1, 10, 11, 20]) == [1, 0.75, 0, 2, 1, None]
    assert delays(policy, [0, 10, 3612, 3620, 3630]) == [1, 2, 1, 2, None]


def test_jitter_follows_the_seed_and_spreads_over_its_range():
    policy, times = replace(BACKOFF, jitter=0.25), range(0, 1000, 100)
    runs = [delays(policy, times, seed) for seed in range(200)]

    assert runs[7] == delays(policy, times, 7)
    assert all(1 <= delay <= 60 for run in runs for delay in run)
    assert 6 <= min(run[3] for run in runs) < 6.2
    assert 9.8 < max(run[3] for run in runs) <= 10


def test_no_number_of_failures_overflows():
    times = range(0, 300_000, 100)

    assert delays(replace(BACKOFF, jitter=0.1), times)[-1] == 60
    assert delays(replace(BACKOFF, multiplier=1e308), times)[-1] == 60
    assert delays(replace(BACKOFF, initial=0, multiplier=1e308), times)[-1] == 0
