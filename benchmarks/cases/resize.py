"""Time from a resize request until the running task sees its new grant, on an idle cluster."""

import socket
import statistics
import sys
import tempfile
import time
from typing import Final

from benchmarks.model import MIB, AtMost, Benchmark, Figures, Metric
from benchmarks.warming import PATIENCE_SECONDS
from benchmarks.workloads import check

RESIZES: Final = 100
SIZES: Final = ((0.5, 256 * MIB), (1, 1024 * MIB))
# A node writes the allocation file after the limits, so a change in it means that they are in force.
TASK: Final = """
import json, os, socket, sys, time
link, last = socket.socket(socket.AF_UNIX), None
link.connect(sys.argv[1])
while True:
    with open(os.environ["SLOTYARD_ALLOCATION_FILE"]) as file:
        grant = json.load(file)
    if grant != last:
        link.sendall(f"{grant['cpus']} {grant['memory']}\\n".encode())
        last = grant
    time.sleep(0.0005)
"""


def measure(contender: str) -> Figures:
    from benchmarks.contenders.slotyard import local_client
    from slotyard import Command

    seconds = []
    with (
        tempfile.TemporaryDirectory() as directory,
        socket.socket(socket.AF_UNIX) as listener,
        local_client() as client,
    ):
        listener.bind(path := f"{directory}/task")
        listener.listen()
        listener.settimeout(PATIENCE_SECONDS)
        job = client.submit(Command([sys.executable, "-c", TASK, path], cpus=SIZES[0][0], memory=SIZES[0][1]))
        link, _ = listener.accept()
        link.settimeout(PATIENCE_SECONDS)
        with link, link.makefile() as grants:
            grants.readline()
            for number in range(1, RESIZES + 1):
                cpus, memory = SIZES[number % 2]
                time.sleep(0.02)  # Lets the cluster finish with the one before.
                started = time.perf_counter()
                job.resize(cpus=cpus, memory=memory)
                seen = grants.readline()
                seconds.append(time.perf_counter() - started)
                check(seen, f"{cpus} {memory}\n")
        job.cancel()
    return {"median": statistics.median(seconds) * 1000, "slowest": max(seconds) * 1000}


BENCHMARK: Final = Benchmark(
    name="resize",
    summary=f"{RESIZES} resizes, up and down, from the request until the task sees its grant",
    contenders=("slotyard",),
    measurements=(measure,),
    metrics=(Metric("median", "ms", (AtMost(50),)), Metric("slowest", "ms", (AtMost(50),))),
)
