"""Asks Slurm's controller what a job's environment may not say: when the job ends, and its memory."""

import asyncio
import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

import structlog

from slotyard.errors import ClusterUnavailable
from slotyard.slurm_job import SlurmJob

log = structlog.get_logger()

SQUEUE_SECONDS: Final = 10.0
_TRIES: Final = 3
_PAUSE_SECONDS: Final = 0.5
_TIME: Final = re.compile(r"(?:([0-9]{1,9})-)?(?:([0-9]{1,9}):)?([0-9]{1,9}):([0-9]{2})")
_MEMORY: Final = re.compile(r"(?:^|,)mem=([0-9]{1,12}(?:\.[0-9]{1,9})?)([KMGTP]?)(?:,|$)")
_CPUS: Final = re.compile(r"(?:^|,)cpu=([1-9][0-9]{0,9})(?:,|$)")


@dataclass(frozen=True, slots=True)
class Grant:
    job: str
    ends_at: float = math.inf
    """On the monotonic clock."""
    memory: int | None = None
    """This process's part, where the environment does not have it."""


async def ask_slurm(job: SlurmJob, env: Mapping[str, str] = os.environ) -> Grant:
    for left in reversed(range(_TRIES)):
        asked_at = time.monotonic()
        try:
            return read_grant(await _squeue(job, env), job, asked_at)
        except (OSError, ClusterUnavailable) as error:
            cause = str(error)
            if not left or isinstance(error, OSError):
                break
        await asyncio.sleep(_PAUSE_SECONDS)
    # Slurm sets this from 23.02 on. It comes second, since it is only as right as this machine's clock.
    if re.fullmatch("[1-9][0-9]{0,11}", end := env.get("SLURM_JOB_END_TIME", "")):
        return Grant(job.id, time.monotonic() + int(end) - time.time())
    log.warning(
        "slurm_time_limit_unknown",
        job=job.id,
        cause=cause,
        advice="it may take tasks that outlast its job; put squeue on its PATH, or give --lifetime",
    )
    return Grant(job.id)


def read_grant(output: str, job: SlurmJob, asked_at: float) -> Grant:
    """The id of an array's last element is also the whole array's, so the output may list other jobs."""
    rows = (line.split() for line in output.splitlines())
    left, resources = next((row[1:] for row in rows if len(row) == 3 and row[0] == job.id), ("", ""))
    if clock := _TIME.fullmatch(left):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        ends_at = asked_at + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    elif left in ("UNLIMITED", "INVALID"):
        # INVALID is a job past its limit, which a site's OverTimeLimit lets run.
        ends_at = math.inf if left == "UNLIMITED" else asked_at
    else:
        raise ClusterUnavailable(f"squeue did not give the job's time: {output.strip()[:200]!r}")
    return Grant(job.id, ends_at, None if job.memory else _memory(resources, job))


def _memory(resources: str, job: SlurmJob) -> int | None:
    """squeue has the whole job's, which was asked for either by node or by CPU. The lesser part is safe."""
    if not (memory := _MEMORY.search(resources)):
        return None
    parts = [1 / (job.nodes * job.tasks)]
    if job.cpus and (cpus := _CPUS.search(resources)):
        parts.append(job.cpus / int(cpus[1]))
    return round(float(memory[1]) * (1 << 10 * " KMGTP".index(memory[2] or "M")) * min(parts))


async def _squeue(job: SlurmJob, env: Mapping[str, str]) -> str:
    process = await asyncio.create_subprocess_exec(
        *("squeue", "--noheader", "--all", "--noconvert", f"--jobs={job.id}"),
        "--Format=JobID:24,TimeLeft:24,tres-alloc:1024",
        # A user's own defaults for squeue could hide the job.
        env={name: value for name, value in env.items() if not name.startswith("SQUEUE_")},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        async with asyncio.timeout(SQUEUE_SECONDS):
            output, _ = await process.communicate()
    except TimeoutError:
        raise ClusterUnavailable(f"squeue did not answer within {SQUEUE_SECONDS:g} s") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    return output.decode(errors="replace")
