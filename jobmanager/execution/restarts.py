"""Restart strategies: whether a job goes on after a failure, and how long it waits first."""

from collections import deque
from dataclasses import dataclass
from hashlib import blake2b
from math import floor
from typing import Final

# Times are compared in whole microseconds, so that rounding cannot move a failure across a boundary.
_SECOND: Final = 1_000_000
_MILLISECOND: Final = 1_000
_FAR_PAST_ANY_DELAY: Final = 2.0**80


@dataclass(frozen=True, slots=True)
class FixedDelay:
    attempts: int
    delay: float


@dataclass(frozen=True, slots=True)
class FailureRate:
    """Gives up when more than `max_failures` fall within one `interval`."""

    max_failures: int
    interval: float
    delay: float


@dataclass(frozen=True, slots=True)
class ExponentialDelay:
    initial: float
    most: float
    multiplier: float
    jitter: float
    """The fraction of a delay by which it may be longer or shorter."""
    reset: float
    """After running for this long, the job starts again from `initial` with all of its attempts."""
    attempts: int | None


RestartPolicy = FixedDelay | FailureRate | ExponentialDelay


class Restarts:
    """One job's failures so far. All times are in seconds."""

    def __init__(self, policy: RestartPolicy, seed: int) -> None:
        self._policy = policy
        self._seed = seed
        self._failures = 0
        self._recent: deque[int] = deque()
        self._planned: int | None = None
        self._attempts = 0
        self._backoff = 0.0

    def after_failure(self, at: float) -> float | None:
        """How long to wait before restarting, or None to give up."""
        self._failures += 1
        match policy := self._policy:
            case FixedDelay():
                return policy.delay if self._failures <= policy.attempts else None
            case FailureRate():
                return self._by_rate(policy, _micros(at))
            case ExponentialDelay():
                return self._backed_off(policy, _micros(at))

    def _by_rate(self, policy: FailureRate, now: int) -> float | None:
        recent = self._recent
        recent.append(now)
        while now - recent[0] > _micros(policy.interval) or len(recent) > policy.max_failures + 1:
            recent.popleft()
        return policy.delay if len(recent) <= policy.max_failures else None

    def _backed_off(self, policy: ExponentialDelay, now: int) -> float | None:
        # A failure while a restart is already planned joins that restart, and costs no attempt.
        if self._planned is None or now > self._planned:
            initial = _micros(policy.initial)
            if self._planned is None or now - self._planned >= _micros(policy.reset):
                self._attempts, self._backoff = 0, initial
            base = floor(self._backoff / _MILLISECOND) * _MILLISECOND
            jittered = round(base * (1 + policy.jitter * self._noise()))
            self._planned = now + min(max(jittered, initial), _micros(policy.most))
            self._attempts += 1
            self._backoff = min(self._backoff * policy.multiplier, _FAR_PAST_ANY_DELAY)
        if policy.attempts is not None and self._attempts > policy.attempts:
            return None
        return (self._planned - now) / _SECOND

    def _noise(self) -> float:
        """Uniform from -1 to 1, and the same whenever these failures are replayed."""
        digest = blake2b(f"{self._seed} {self._failures}".encode(), digest_size=4).digest()
        return int.from_bytes(digest) / (1 << 31) - 1


def _micros(seconds: float) -> int:
    return round(seconds * _SECOND)
