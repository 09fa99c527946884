"""Job files and jobs that wait for other jobs, on a real cluster."""

import os
import pty
from contextlib import suppress

import pytest

from slotyard import Command, Flow, JobFailed, JobFile, NotFound, Refused
from tests.support import is_alive, lines_of, until

slow = pytest.mark.slow

# Notes its start in `ran`, waits while `hold.NAME` exists, and fails if `fail.NAME` does.
STEP = """\
echo "$1" >> ran; echo $$ > "pid.$1"
while [ -e "hold.$1" ]; do sleep 0.02; done
[ ! -e "fail.$1" ] || { echo "$1 went wrong" >&2; exit 3; }
echo "$1 done"
"""
NIGHTLY = """\
name: nightly
cpus: 0.5
tasks:
  fetch: {command: [sh, step.sh, "fetch{entry}"], each_line: urls.txt}
  clean: {command: [sh, step.sh, "clean{index}"], array: 1-3, after: [fetch]}
  check: {command: [sh, step.sh, "check{index}"], array: 1-3, after_each: [clean]}
  train: {command: "sh step.sh train$RANK", gang: 2, after: [check]}
  aside: {command: [sh, step.sh, aside], time: 12:00:00}
"""
EVERY_TASK = ["aside", "check1", "check2", "check3", "clean1", "clean2", "clean3"]
EVERY_TASK += ["fetchA", "fetchB", "train0", "train1"]


class Project:
    def __init__(self, directory):
        self.directory = directory
        (directory / "step.sh").write_text(STEP)
        (directory / "urls.txt").write_text("A\nB\n")
        (directory / "job.yaml").write_text(NIGHTLY)

    def mark(self, *names):
        for name in names:
            (self.directory / name).touch()

    def clear(self, name):
        (self.directory / name).unlink()

    def ran(self):
        return lines_of(self.directory / "ran")

    def started(self, *names):
        until(lambda: set(names) <= set(self.ran()), what=f"{names} to start")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


def task(name, **options):
    return Command(["sh", "step.sh", name], **options)


def failure_of(job):
    with pytest.raises(JobFailed) as failure:
        job.wait(60)
    return failure.value


def unfinished(job):
    return {f"{each.vertex}:{each.index}": each.reason for each in job.tasks() if each.state != "FINISHED"}


def test_after_waits_for_a_whole_step_and_after_each_for_one_index(shared, project):
    project.mark("hold.fetchB", "hold.clean2")
    job = shared.client().submit(JobFile("job.yaml"))

    until(lambda: job.status().tasks.get("FINISHED") == 2)
    assert set(project.ran()) <= {"fetchA", "fetchB", "aside"}
    project.clear("hold.fetchB")
    until(lambda: job.status().tasks.get("FINISHED") == 7)
    assert unfinished(job).keys() == {"clean:2", "check:2", "train:0", "train:1"}
    assert "check2" not in project.ran()
    project.clear("hold.clean2")
    status = job.wait(60)

    assert sorted(project.ran()) == EVERY_TASK
    assert (project.ran()[-3], sorted(project.ran()[-2:])) == ("check2", ["train0", "train1"])
    assert (status.name, status.kind) == ("nightly", "steps")
    assert [(each.name, each.tasks["FINISHED"]) for each in status.vertices] == [
        ("fetch", 2),
        ("clean", 3),
        ("check", 3),
        ("train", 2),
        ("aside", 1),
    ]
    assert job.logs("clean:2") == "clean2 done\n"


def test_a_failure_ends_what_depends_on_it_and_retry_resumes_there(shared, project):
    project.mark("fail.clean2")
    job = shared.client().submit(JobFile("job.yaml"))

    failure = failure_of(job)

    assert unfinished(job) == {
        "clean:2": "exit-code",
        **dict.fromkeys(["check:2", "train:0", "train:1"], "dependency-failed"),
    }
    assert (failure.status.state, failure.status.failures[0].vertex) == ("FAILED", "clean")
    assert "task clean:2's standard error:\nclean2 went wrong" in failure.__notes__[0]
    project.clear("fail.clean2")
    project.clear("ran")
    assert job.retry().wait(60).tasks == {"FINISHED": len(EVERY_TASK)}
    assert sorted(project.ran()) == ["check2", "clean2", "train0", "train1"]


def test_the_child_of_a_failed_job_ends_with_a_reason_and_blocks_nobody(shared, project):
    client = shared.client()
    project.mark("hold.parent", "fail.parent")
    parent = client.submit(task("parent"))
    child = client.submit(task("child", after=parent))
    grandchild = client.submit(JobFile("job.yaml", after=[child.id]))
    report = client.submit(task("report", after_any=[parent, grandchild]))

    client.submit(task("later")).wait(60)
    status, why = child.status(), child.why()
    assert (status.state, status.waiting_for, status.allocations) == ("CREATED", [parent.id], [])
    assert why.reason == "dependency"
    assert str(parent.id) in why.message
    project.clear("hold.parent")
    report.wait(60)

    assert f"job {parent.id}" in failure_of(child).status.error
    assert failure_of(grandchild).status.state == "FAILED"
    assert {*unfinished(child).values(), *unfinished(grandchild).values()} == {"dependency-failed"}
    assert sorted(project.ran()) == ["later", "parent", "report"]


@slow
def test_a_chain_is_mended_by_retrying_from_its_first_failure(shared, project):
    client = shared.client()
    project.mark("fail.parent")
    parent = client.submit(task("parent"))
    failure_of(parent)
    child = client.submit(task("child", after=parent))
    failure_of(child)

    with pytest.raises(Refused, match=f"job {parent.id}"):
        child.retry()
    project.clear("fail.parent")
    project.mark("hold.parent")
    mended, again = parent.retry(), child.retry()
    assert again.status().waiting_for == [mended.id]
    project.clear("hold.parent")
    again.wait(60)

    assert project.ran() == ["parent", "parent", "child"]
    with pytest.raises((NotFound, Refused), match=str(again.id + 1)):
        client.submit(task("orphan", after=again.id + 1))


@slow
def test_the_command_line_chains_jobs_and_says_why_one_waits(shared, project):
    def submit(name, *flags):
        return shared.cli("submit", *flags, "--", "sh", "step.sh", name, cwd=project.directory).stdout.strip()

    project.mark("hold.first", "hold.other")
    first, other = submit("first"), submit("other")
    second = submit("second", "--after", first, "--after-any", other)
    doomed = submit("doomed", "--after", f"{first},{other}")

    assert shared.json("why", second)["reason"] == "dependency"
    assert f"waits for  job {first}, job {other}" in shared.cli("status", second).stdout
    shared.cli("cancel", other)
    assert f"job {other}" in shared.cli("wait", doomed, status=1).stderr
    assert shared.json("status", second)["waiting_for"] == [int(first)]
    project.clear("hold.first")
    shared.cli("wait", second)
    assert "doomed" not in project.ran()


@slow
def test_reports_name_the_step_and_their_advice_works(shared, project):
    project.mark("fail.clean2")

    run = shared.cli("run", "-f", "job.yaml", "--name", "renamed", status=1, cwd=project.directory)

    assert "aside done" in run.stdout.splitlines()
    assert "task clean:2: " in run.stderr
    look, resume = (line.partition(": slotyard ")[2].split() for line in run.stderr.splitlines()[-2:])
    assert shared.cli(*look).stdout == "clean2 went wrong\n"
    id = resume[1]
    rows = [" ".join(line.split()) for line in shared.cli("status", id).stdout.splitlines()]
    assert rows[0] == f"job {id}: renamed"
    assert "clean 2 finished, 1 failed 0.5 CPUs sh step.sh 'clean{index}'" in rows
    assert shared.cli("tasks", id, "--state", "failed").stdout.splitlines()[1].startswith("clean:2 ")
    assert shared.cli("logs", id, "--task", "aside").stdout == "aside done\n"
    assert "as in clean:1" in shared.cli("logs", id, "--task", "clean", status=2).stderr
    assert 'did you mean "aside"' in shared.cli("logs", id, "--task", "asdie", status=2).stderr
    project.clear("fail.clean2")
    retried = shared.cli(*resume)
    assert "in clean, check, train" in retried.stderr
    shared.cli("wait", retried.stdout.strip())


@slow
def test_one_task_is_cancelled_and_one_step_resized(shared, project):
    project.mark("hold.clean2", "hold.aside")
    job = shared.client().submit(JobFile("job.yaml"))
    project.started("clean2", "aside")

    shared.cli("resize", job.id, "--step", "aside", "--cpus", "0.25", "--wait")
    assert [each.resources["cpus"] for each in job.status().vertices] == [0.5, 0.5, 0.5, 0.5, 0.25]
    shared.cli("cancel", job.id, "--task", "clean:2")
    shared.cli("cancel", job.id, "--task", "aside")

    failure_of(job)
    assert unfinished(job) == {
        **dict.fromkeys(["clean:2", "aside:0"], "canceled"),
        **dict.fromkeys(["check:2", "train:0", "train:1"], "dependency-failed"),
    }


@slow
def test_a_terminal_shows_which_task_wrote_each_line(shared, project):
    (project.directory / "two.yaml").write_text(
        "tasks:\n  a: {command: [echo, '{index}'], array: 7-8}\n  last: {command: printf end, after: a}\n"
    )
    ours, theirs = pty.openpty()
    shown = b""

    with shared.spawn_cli("run", "-f", "two.yaml", cwd=project.directory, stdout=theirs) as run:
        os.close(theirs)
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)

    assert run.returncode == 0
    assert sorted(shown.decode().splitlines()) == ["a:7  | 7", "a:8  | 8", "last | end"]


@slow
def test_an_invalid_file_or_flag_exits_with_2_before_any_cluster_is_needed(cluster, project):
    def refused(*arguments):
        return cluster.cli("submit", *arguments, status=2, cwd=project.directory).stderr

    (project.directory / "bad.yaml").write_text(NIGHTLY.replace("[fetch]", "[train]"))

    assert refused("-f", "bad.yaml").startswith("error: bad.yaml:5: there is a cycle: clean waits for train")
    assert "give a step the key array" in refused("-f", "job.yaml", "--array", "1-2")
    assert "not both" in refused("-f", "job.yaml", "--", "true")
    assert "not a job's id" in refused("--after", "afterok:3", "--", "true")


@slow
def test_steps_and_waiting_jobs_outlive_the_jobmanager(cluster, project):
    client = cluster.start(taskmanagers=2).client()
    project.mark("hold.clean1", "hold.clean2")
    job = client.submit(JobFile("job.yaml"))
    child = client.submit(task("child", after=job))
    project.started("clean1", "clean2", "check3")
    pid = int(until(lambda: lines_of(project.directory / "pid.clean1"))[0])

    cluster.jobmanager.kill()
    project.clear("hold.clean1")
    until(lambda: not is_alive(pid))
    cluster.jobmanager.start()
    cluster.await_nodes("node1", "node2")

    project.started("check1")
    assert "check2" not in project.ran()
    assert child.status().waiting_for == [job.id]
    project.clear("hold.clean2")
    child.wait(60)
    assert (sorted(project.ran()[:-1]), project.ran()[-1]) == (EVERY_TASK, "child")
    cluster.assert_settled()


@slow
def test_a_dataflow_reads_what_an_earlier_job_wrote_and_its_failure_is_traced(shared, project):
    client = shared.client()
    project.mark("hold.writer")
    writer = client.submit(Command("sh step.sh writer && echo 0 > numbers.txt"))
    flow = Flow("inverses", parallelism=1, after=writer)
    flow.read_text("numbers.txt").map(lambda line: 1 / int(line), name="invert").write_jsonl("out")
    job = client.submit(flow)
    assert job.why().reason == "dependency"
    project.clear("hold.writer")

    assert failure_of(job).status.kind == "dataflow"

    shown = shared.cli("status", job.id).stdout
    for expected in ("VERTEX", "operator invert", "numbers.txt: ZeroDivisionError", "| Traceback"):
        assert expected in shown
    assert "--task" not in shown
    assert shared.cli("tasks", job.id).stdout.splitlines()[1].startswith("prepare:0 ")
