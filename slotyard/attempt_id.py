"""An attempt id: the epoch of the JobManager that issued it, above the attempt's number."""

from typing import Final

_NUMBER_BITS: Final = 20
LAST_ATTEMPT: Final = (1 << _NUMBER_BITS) - 1


def attempt_id(epoch: int, number: int) -> int:
    return epoch << _NUMBER_BITS | number


def attempt_number(attempt: int) -> int:
    return attempt & LAST_ATTEMPT
