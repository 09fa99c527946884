"""State outlives its job: in savepoints and kept checkpoints, into changed code, and never in silence."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from slotyard import AsyncClient, Command, Flow, InvalidRequest, JobFailed, Refused
from tests.integration.streams import WordCount, committed, drop, running_counts, stream_until
from tests.support import require, until

pytestmark = pytest.mark.slow


def first_sight(event, context):
    seen, context.state = context.state, True
    return () if seen else [event]


def version(number, directory, name, **options):
    """Lines are "ID WORD". The first version drops repeated ids, and the second has another step instead."""
    options |= {"checkpoint_interval": 0.2, "checkpoint_dir": directory / f"{name}.checkpoints"}
    flow = Flow(name, mode="streaming", parallelism=number, **options)
    events = flow.read_text(directory / "in", watch=0.05, name="events").map(str.split)
    if number == 1:
        events = events.key_by(lambda event: event[0]).process(first_sight, name="dedupe")
    else:
        events = events.filter(bool)
    events.key_by(lambda event: event[1]).count(name="count").write_jsonl(directory / "out", name="out")
    return flow


class Upgrade:
    """The first version has counted a twice and b once, and has left a savepoint and its checkpoints."""

    def __init__(self, cluster, directory):
        self.client, self.directory = cluster.client(), directory
        drop(directory / "in", "1.txt", ["1 a", "2 a", "1 a", "3 b"])
        self.job = self.client.submit(version(1, directory, "old"))
        stream_until(self.job, lambda _: len(committed(directory / "out")) == 3, "the first counts")
        self.savepoint = self.job.savepoint(directory / "savepoints")
        self.job.cancel()
        until(lambda: self.job.status().state == "CANCELED")
        self.checkpoint = self.job.status().stream.last_checkpoint.path
        drop(directory / "in", "2.txt", ["1 a", "4 c"])

    def refusal(self, number, path, **options):
        with pytest.raises((JobFailed, InvalidRequest)) as failure:
            self.client.submit(version(number, self.directory, "refused", restore_from=path, **options)).wait(
                60
            )
        assert sorted(committed(self.directory / "out")) == running_counts("aab")
        return str(failure.value)

    def carries_on(self, job, words):
        stream_until(job, lambda _: len(committed(self.directory / "out")) >= len(words), "the later counts")
        job.savepoint(self.directory / "savepoints", stop=True)
        assert sorted(committed(self.directory / "out")) == running_counts(words)


@pytest.mark.parametrize("kind", ["savepoint", "checkpoint"])
def test_changed_code_is_refused_by_name_or_allowed_to_drop_state(shared, tmp_path, kind):
    old = Upgrade(shared, tmp_path)
    path = getattr(old, kind)
    refusal = old.refusal(2, path)
    assert "dedupe" in refusal
    assert "allow_dropped_state" in refusal

    job = old.client.submit(version(2, tmp_path, "new", restore_from=path, allow_dropped_state=True))
    old.carries_on(job, "aabac")


def test_damage_is_reported_and_an_older_checkpoint_is_never_taken_unasked(shared, tmp_path):
    old = Upgrade(shared, tmp_path)
    newest = Path(old.checkpoint)
    assert len([each for each in newest.parent.iterdir() if each.is_dir()]) >= 2
    files = sorted(
        (each for each in newest.rglob("*") if each.is_file()), key=lambda each: each.stat().st_size
    )
    for file in (files[0], files[-1]):
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        for path in (newest, newest.parent):
            assert str(newest) in old.refusal(1, path)
        file.write_bytes(whole)

    shutil.rmtree(newest)
    with pytest.raises(JobFailed, match=newest.name):
        old.job.retry().wait(60)
    (tmp_path / "empty").mkdir()
    for path in (tmp_path / "empty", tmp_path / "absent"):
        assert str(path) in old.refusal(1, path)


def test_retry_resumes_from_the_last_checkpoint(shared, tmp_path):
    old = Upgrade(shared, tmp_path)
    with pytest.raises(Refused, match=old.checkpoint):
        old.job.savepoint(tmp_path)
    done = shared.cli("retry", old.job.id)
    assert f"from its last checkpoint, {old.checkpoint}" in done.stderr
    again = old.client.job(int(done.stdout))
    with pytest.raises(Refused, match=f"job {again.id} is already a retry"):
        old.job.retry()
    old.carries_on(again, "aabc")


def test_the_command_line_shows_saves_and_stops_a_streaming_job(shared, tmp_path):
    with WordCount(shared, tmp_path) as run:
        run.commits_more(slots=2)
        shown, stream = shared.cli("status", run.job.id).stdout, shared.json("status", run.job.id)["stream"]
        for words in (
            "records/s in 2 slots",
            "0 late, 0 bad",
            " ago, ",
            "BACK-PRESSURE",
            f"{tmp_path}/check",
        ):
            assert words in shown
        assert (stream["slots"], stream["last_checkpoint"]["size"] > 0) == (2, True)
        assert stream["metrics"].keys() == {"records_per_second", "watermark", "back_pressure", "lag"}

        (tmp_path / "file").touch()
        assert "file" in shared.cli("savepoint", run.job.id, tmp_path / "file", "--stop", status=1).stderr
        run.commits_more()
        path = Path(shared.cli("savepoint", run.job.id, "kept", "--stop", cwd=tmp_path).stdout.rstrip("\n"))
        assert (path.parent, path.is_dir(), run.job.status().state) == (tmp_path / "kept", True, "FINISHED")

    with WordCount(shared, tmp_path, earlier=run.words, restore_from=path, parallelism=3) as resumed:
        assert resumed.commits_more().restored_from
        resumed.finish()


def test_async_savepoints_and_what_is_refused(shared, tmp_path):
    async def stop(id):
        async with AsyncClient(shared.access) as client:
            job = await client.job(id)
            return await job.savepoint(tmp_path / "caf\udce9", stop=True), await job.status()

    run = WordCount(shared, tmp_path)
    run.commits_more()
    with pytest.raises(InvalidRequest, match="path of a directory"):
        run.job.savepoint("")
    path, status = asyncio.run(stop(run.job.id))
    assert (os.path.isdir(path), status.state) == (True, "FINISHED")

    command = shared.client().submit(Command(["true"], scratch=True))
    assert command.wait(30).stream is None
    assert "not a streaming flow" in shared.cli("savepoint", command.id, tmp_path, status=1).stderr


def test_a_checkpoint_directory_that_nodes_do_not_share_is_refused(cluster, tmp_path):
    require(subprocess.run(["unshare", "--mount", "true"]).returncode == 0, "root, to make mount namespaces")
    (tmp_path / "checkpoints").mkdir()
    private = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        tmp_path / "checkpoints",
    ]
    cluster.start(slots=1)
    cluster.start_taskmanager("node2", "--slots", 1, prefix=private)

    run = WordCount(cluster, tmp_path, min_parallelism=2)
    with pytest.raises(JobFailed, match="share") as failure:
        run.job.wait(60)
    assert str(tmp_path / "checkpoints") in failure.value.status.error
    assert (failure.value.status.restarts, committed(run.out)) == (0, [])
