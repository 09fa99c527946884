"""`--upload` freezes a directory at submission."""

import os
import re
from pathlib import Path

import pytest

from slotyard import Command, InvalidRequest, JobFailed, limits
from tests.support import until


def sparse(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def write_script(directory, text):
    (directory / "main.sh").write_text(f"#!/bin/sh\n{text}\n")
    (directory / "main.sh").chmod(0o755)


def test_code_edited_after_submission_does_not_reach_the_job_or_its_retries(shared, tmp_path):
    client = shared.client()
    blocker = client.submit(Command(["sleep", "100"], array=range(4)))
    until(lambda: blocker.status().tasks.get("RUNNING") == 4)
    for skipped in (".git/objects/pack", ".venv/lib/big.so", "data/big.bin"):
        sparse(tmp_path / skipped, limits.UPLOAD_BYTES + 1)
    (tmp_path / ".gitignore").write_text("data/\n")

    write_script(tmp_path, "echo v1; exit 1")
    first = client.job(
        int(shared.cli("submit", "--upload", "--retries", 1, "--", "./main.sh", cwd=tmp_path).stdout)
    )
    live = client.submit(Command(["./main.sh"], cwd=tmp_path))
    write_script(tmp_path, "echo v2; ls -A")
    second = client.submit(Command(["./main.sh"], cwd=tmp_path, upload=True))
    blocker.cancel()

    with pytest.raises(JobFailed):
        first.wait(30)
    assert [first.logs(attempt=number) for number in (0, 1)] == ["v1\n", "v1\n"]
    assert second.wait(30).code == "frozen"
    assert sorted(second.logs().split()) == [".gitignore", "main.sh", "v2"]
    assert live.wait(30).code == "live"
    assert live.logs().startswith("v2\n")
    again = first.retry()
    with pytest.raises(JobFailed):
        again.wait(30)
    assert again.logs() == "v1\n"


def test_files_written_in_an_upload_stay_on_the_node_and_status_says_where(shared, tmp_path):
    command = Command("echo 42 > result.txt; echo done", cwd=tmp_path, upload=True, output="out/log.txt")
    job = shared.client().submit(command)
    job.wait(30)

    shown = shared.cli("status", job.id).stdout

    assert "frozen" in shown
    node, directory = re.search(r"files +on (\w+), in (.*)", shown).groups()
    assert node == job.tasks()[0].node
    assert Path(directory, "result.txt").read_text() == "42\n"
    assert Path(directory, "out/log.txt").read_text() == "done\n"
    assert os.listdir(tmp_path) == []


def test_oversize_snapshot_is_refused_with_its_biggest_directories(shared, tmp_path):
    sparse(tmp_path / "checkpoints/a/last.pt", 400 * limits.MIB)
    sparse(tmp_path / "data/train.bin", 200 * limits.MIB)

    refusal = shared.cli("submit", "--upload", "--", "true", cwd=tmp_path, status=2)

    assert "the limit is 512Mi" in refusal.stderr
    assert "the biggest are checkpoints/ (400Mi), data/ (200Mi)" in refusal.stderr
    assert refusal.stdout == ""


def test_upload_of_a_missing_directory_is_refused(shared, tmp_path):
    with pytest.raises(InvalidRequest, match=r"cannot upload .*absent: No such file"):
        shared.client().submit(Command(["true"], cwd=tmp_path / "absent", upload=True))
