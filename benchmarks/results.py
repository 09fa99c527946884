"""Reduces a benchmark's runs to medians, and judges them against its targets."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from benchmarks.model import AtLeast, Benchmark, Figures, Metric, Target


class Verdict(StrEnum):
    MET = "met"
    MISSED = "missed"
    # Slotyard, or a peer that the target names, has no figure.
    NOT_JUDGED = "not judged"


@dataclass(frozen=True, slots=True)
class Judgement:
    target: str
    ratio: float | None
    verdict: Verdict


@dataclass(frozen=True, slots=True)
class Result:
    benchmark: str
    metric: str
    unit: str
    samples: Mapping[str, Sequence[float]]
    medians: Mapping[str, float]
    judgements: Sequence[Judgement]


@dataclass(frozen=True, slots=True)
class Failure:
    benchmark: str
    contender: str
    error: str


def describe(target: Target) -> str:
    bound = f"{'>=' if isinstance(target, AtLeast) else '<='} {target.limit:g}"
    if not target.peers:
        return bound
    return f"{bound}x {'best of ' if len(target.peers) > 1 else ''}{', '.join(target.peers)}"


def judge(target: Target, medians: Mapping[str, float]) -> Judgement:
    if not medians.keys() >= {"slotyard", *target.peers}:
        return Judgement(describe(target), None, Verdict.NOT_JUDGED)
    value, ratio = medians["slotyard"], None
    if target.peers:
        best = max if isinstance(target, AtLeast) else min
        value = ratio = value / best(medians[peer] for peer in target.peers)
    met = value >= target.limit if isinstance(target, AtLeast) else value <= target.limit
    return Judgement(describe(target), ratio, Verdict.MET if met else Verdict.MISSED)


def summarize(benchmark: Benchmark, metric: Metric, runs: Mapping[str, Sequence[Figures]]) -> Result:
    samples = {
        contender: values
        for contender, figures in runs.items()
        if (values := [run[metric.name] for run in figures if metric.name in run])
    }
    medians = {contender: statistics.median(values) for contender, values in samples.items()}
    judgements = [judge(target, medians) for target in metric.targets]
    return Result(benchmark.name, metric.name, metric.unit, samples, medians, judgements)
