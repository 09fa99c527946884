"""Seeded job logs of sites that differ in size, load, time scale and their users' habits."""

from itertools import accumulate
from math import ceil, exp, log, log2, pi, sin
from random import Random
from typing import Final, NamedTuple

from jobmanager.core.config import Backfill
from jobmanager.simulation.jobs import replay_jobs
from jobmanager.simulation.measures import Measures, measure
from jobmanager.simulation.policies import Policy, config_for
from jobmanager.simulation.workload import Cluster, Request, Workload

JOBS: Final = 4000
DAY: Final = 86_400


class Site(NamedTuple):
    processors: int
    load: float
    longest: int
    """The greatest time limit, in seconds."""
    widest: float
    """The largest usual job, as a share of the processors."""
    habit: float
    """The chance that a user's next jobs are of the same program as the last."""
    careless: float
    """The share of the users who always ask for the greatest limit."""


SITES: Final = (
    Site(64, 0.65, 2 * DAY, 0.5, 0.8, 0.2),
    Site(128, 0.75, DAY, 1, 0.8, 0.5),
    Site(128, 0.85, 4 * 3600, 0.25, 0.5, 0),
    Site(256, 0.7, 7 * DAY, 0.25, 0.9, 0.8),
    Site(512, 0.8, 12 * 3600, 0.5, 0.2, 0.2),
    Site(512, 0.6, 2 * 3600, 1, 0.5, 1),
    Site(1024, 0.8, 3 * DAY, 0.5, 0.8, 0.5),
    Site(4096, 0.75, DAY, 0.25, 0.5, 0.2),
)


class Program(NamedTuple):
    seconds: float
    size: int
    limit: int


def job_log(site: Site, seed: int) -> Workload:
    """Users submit a few runs of one program at a time, mostly by day. A tenth of the runs fail at once."""
    random, users = Random(seed), range(60)
    activity = list(accumulate(1 / (user + 1) for user in users))
    careless = [random.random() < site.careless for _ in users]
    programs = [_program(site, each, random) for each in careless]
    sittings: list[list[tuple[float, int, Request]]] = []
    while sum(map(len, sittings)) < JOBS:
        (user,) = random.choices(users, cum_weights=activity)
        if random.random() > site.habit:
            programs[user] = _program(site, careless[user], random)
        seconds, size, limit = programs[user]
        runs = [
            random.uniform(1, 60) if random.random() < 0.1 else seconds * random.lognormvariate(0, 0.7)
            for _ in range(ceil(random.expovariate(1 / 2)))
        ]
        sittings.append([(ceil(min(run, limit)), limit, Request(f"user{user}", size)) for run in runs])
    work = sum(run * request.cpus for sitting in sittings for run, _, request in sitting)
    span = work / site.processors / site.load
    workload = Workload()
    workload.processors = site.processors
    for sitting, now in zip(sittings, sorted(_by_day(span, random) for _ in sittings), strict=True):
        for run, limit, request in sitting:
            now += random.expovariate(1 / 120)
            workload.add(ceil(now), run, limit, request)
    return workload


def waits_under(backfill: Backfill, workload: Workload) -> Measures:
    cluster = Cluster.pool(workload.processors)
    measures = measure(workload, cluster, replay_jobs(workload, cluster, config_for(Policy(backfill))))
    if not measures:
        raise ValueError("no job of the log ran")
    return measures


def _program(site: Site, careless: bool, random: Random) -> Program:
    seconds = exp(random.uniform(log(30), log(site.longest)))
    size = 2 ** random.randint(0, round(log2(site.processors * site.widest)))
    limit = site.longest if careless else 900 * ceil(seconds * random.uniform(1.5, 8) / 900)
    return Program(seconds, size, min(limit, site.longest))


def _by_day(span: float, random: Random) -> float:
    while True:
        time = random.uniform(0, span)
        if random.uniform(0, 1.6) < 1 + 0.6 * sin(2 * pi * time / DAY):
            return time
