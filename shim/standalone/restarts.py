"""When a container that has ended runs again."""

from typing import Final

from slotyard.manifests.model import RestartPolicy

_LONGEST_DELAY: Final = 300.0
_HEALTHY_SECONDS: Final = 600.0


def runs_again(policy: RestartPolicy, succeeded: bool) -> bool:
    return policy is RestartPolicy.ALWAYS or (policy is RestartPolicy.ON_FAILURE and not succeeded)


class BackOff:
    """At once, then after 1 s, 2 s, 4 s and so on. A long run starts it afresh."""

    def __init__(self) -> None:
        self._next = 0.0

    def delay_after(self, seconds_run: float) -> float:
        delay = 0.0 if seconds_run >= _HEALTHY_SECONDS else self._next
        self._next = min(max(2 * delay, 1.0), _LONGEST_DELAY)
        return delay
