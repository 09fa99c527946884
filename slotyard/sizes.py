"""Reads and prints amounts of memory, CPU and GPU as people write them."""

import math
import re
from fractions import Fraction
from typing import Final

from slotyard import limits
from slotyard.errors import InvalidRequest

NUMBER: Final = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SIZE: Final = re.compile(rf"({NUMBER})\s*(?:([kmgtp])(i?))?(b?)", re.IGNORECASE | re.ASCII)


def parse_size(value: str | int, option: str) -> int:
    """Bytes, from a size such as "4Gi" (binary) or "4G" (decimal)."""
    match = _SIZE.fullmatch(str(value).strip())
    if match is None:
        raise InvalidRequest(f"{option}: {value!r} is not a size; write it like 512Mi, 4Gi or 4G")
    number, prefix, binary, byte = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    size: int = math.ceil(Fraction(number) * (1024 if binary else 1000) ** power)
    if not prefix and not byte and 0 < size < limits.MIB:
        raise InvalidRequest(
            f"{option}: {value} could mean {number} bytes or, as in Slurm, {number} megabytes\n"
            f"add a unit, as in {number}Mi or {number}Gi"
        )
    if size > limits.AMOUNT:
        raise InvalidRequest(f"{option}: {value} is too large")
    return size


def format_size(size: int) -> str:
    for power, unit in ((4, "Ti"), (3, "Gi"), (2, "Mi"), (1, "Ki")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f}".removesuffix(".0") + unit
    return f"{size}B"


def exact_size(size: int) -> str:
    """Text that parse_size reads back as this very size, for a command that is offered to the user."""
    units = (("Gi", 1024**3), ("G", 1000**3), ("Mi", 1024**2), ("M", 1000**2), ("B", 1))
    return next(f"{size // length}{unit}" for unit, length in units if size % length == 0) if size else "0"


def parse_cpus(value: float | str, option: str) -> int:
    """Thousandths of a CPU, from a number or from thousandths such as "500m"."""
    if isinstance(value, str) and (thousandths := re.fullmatch(rf"({NUMBER})m", value.strip())):
        cpus = float(thousandths[1]) / 1000
    else:
        cpus = parse_number(value, option, "a number of CPUs, such as 2, 0.5 or 500m")
    if not limits.LEAST_CPUS <= cpus <= 1_000_000:
        raise InvalidRequest(f"{option}: {value} must be between {limits.LEAST_CPUS} and 1,000,000")
    return round(cpus * 1000)


def parse_gpus(value: float | str, option: str) -> int:
    """Thousandths of a GPU: a share of one device, or whole devices."""
    gpus = parse_number(value, option, "a number of GPUs, such as 1 or 0.25")
    if not 0 <= gpus <= limits.GPUS:
        raise InvalidRequest(f"{option}: {value} must be between 0 and {limits.GPUS:,}")
    if gpus > 1 and not gpus.is_integer():
        raise InvalidRequest(
            f"{option}: {value} must be a whole number or below 1, since a fraction is of one device\n"
            f"ask for {math.floor(gpus)} or {math.ceil(gpus)}"
        )
    thousandths = round(gpus * 1000)
    if not math.isclose(gpus * 1000, thousandths):
        raise InvalidRequest(
            f"{option}: {value} is finer than a thousandth of a GPU; write {max(int(gpus * 1000), 1) / 1000}"
        )
    return thousandths


def parse_number(value: float | str, option: str, what: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InvalidRequest(f"{option}: {value!r} is not {what}") from None
