"""Counts primes with an Executor, on your cluster or, if you have none, on a temporary one."""

from math import isqrt

from slotyard import Executor

LIMIT = 100_000_000
STEP = 500_000


def primes_from(start):
    """The number of primes in [start, start + STEP), by a sieve."""
    sieve = bytearray([1]) * STEP
    for factor in range(2, isqrt(start + STEP) + 1):
        first = max(factor * factor - start, -start % factor)
        sieve[first::factor] = bytes(len(range(first, STEP, factor)))
    return sieve.count(1, 2 if start == 0 else 0)


with Executor(name="count-primes") as pool:
    total = sum(pool.map(primes_from, range(0, LIMIT, STEP)))
print(f"there are {total:,} primes below {LIMIT:,}")
