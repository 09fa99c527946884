"""Submits an array from Python, sees which tasks failed and why, and runs only those again."""

import tempfile
from pathlib import Path

from slotyard import Command, JobFailed, LocalCluster

with (
    tempfile.TemporaryDirectory() as directory,
    LocalCluster(taskmanagers=2, slots=1) as cluster,
    cluster.client() as client,
):
    Path(directory, "monday.txt").write_text("one two three\n")
    job = client.submit(Command(["wc", "-w", "{entry}"], entries=["monday.txt", "friday.txt"], cwd=directory))
    try:
        job.wait(timeout=60)
    except JobFailed:
        for task in job.tasks():
            print(f"{task.entry}: {task.state}: {job.logs(task.index).strip()}")

    Path(directory, "friday.txt").write_text("four five\n")
    again = job.retry()
    again.wait(timeout=60)
    print(f"the retry ran {len(again.tasks())} task: {again.logs().strip()}")
