"""`slotyard run` at a terminal, in a pipeline and in a script."""

import os
import pty
import signal
from contextlib import suppress

import pytest

from slotyard import Command, JobFailed
from tests.support import until


def latest_job(cluster):
    client = cluster.client()
    return client.job(client.jobs(ended=1)[-1].id)


def state_at_end(job):
    with suppress(JobFailed):
        job.wait(30)
    return job.status().state


def test_streams_stay_apart_and_the_exit_status_is_the_tasks(shared):
    done = shared.cli("run", "--", "sh", "-c", "printf out; echo err >&2; exit 42", status=42)

    assert done.stdout == "out"
    assert done.stderr == f"err\nerror: job {latest_job(shared).id} failed: exit code 42\n"


def test_flags_after_the_program_are_its_own_and_no_shell_reads_them(shared):
    done = shared.cli("run", "echo", "--name", "$HOME", "*", "{index}", "--help")

    assert (done.stdout, done.stderr) == ("--name $HOME * {index} --help\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "sh", "-c", "kill -USR1 $$"], 138, "killed by SIGUSR1"),
        (["--", "echo hello"], 127, "a command runs without a shell"),
        (["--time", "100ms", "--", "sleep", "100"], 143, "it passed its time limit of 0.1s"),
    ],
)
def test_exit_status_is_as_a_shell_gives_it(shared, arguments, status, message):
    assert shared.cli("run", *arguments, status=status).stderr.count(message) == 1


@pytest.mark.parametrize(
    ("content", "mode", "program", "code", "hint"),
    [
        (b"#!/bin/sh\n", 0o755, "job.sh", 127, r"write \./job\.sh"),
        (b"#!/bin/sh\n", 0o644, "./job.sh", 126, "chmod"),
        (b"#!/bin/sh\r\n", 0o755, "./job.sh", 127, "Windows line endings"),
        (b"echo hello\n", 0o755, "./job.sh", 126, "a script needs a first line"),
    ],
)
def test_script_that_cannot_start_says_what_to_do(shared, tmp_path, content, mode, program, code, hint):
    (tmp_path / "job.sh").write_bytes(content)
    (tmp_path / "job.sh").chmod(mode)
    job = shared.client().submit(Command([program], cwd=tmp_path))

    with pytest.raises(JobFailed, match=hint):
        job.wait(30)

    assert [(task.reason, task.exit_code) for task in job.tasks()] == [("launch-failed", code)]


def test_each_line_of_standard_input_stays_one_argument(shared):
    entries = ["two words", "$(false); 'quoted\"", "{index}", "-n", "naïve "]

    done = shared.cli(
        "run",
        "--each-line",
        "-",
        "--",
        "printf",
        r"%s|%s\n",
        "{index}",
        "<{entry}>",
        input="\n".join(entries),
    )

    assert sorted(done.stdout.splitlines()) == [f"{index}|<{entry}>" for index, entry in enumerate(entries)]
    assert done.stderr == "warning: the entry 'naïve ' ends in a space, which is passed on with it\n"


def test_lines_of_concurrent_tasks_are_not_mixed(shared):
    script = "for part in 1 2 3; do printf {index}; sleep 0.1; done; echo"

    done = shared.cli("run", "--array", "1-4", "--", "sh", "-c", script)

    assert sorted(done.stdout.split()) == ["111", "222", "333", "444"]


def test_failed_array_runs_to_its_end_and_shows_every_attempt(shared):
    script = "echo {index}.$SLOTYARD_ATTEMPT; test {index} != 5"

    done = shared.cli("run", "--array", "1,5,9", "--retries", 1, "--", "sh", "-c", script, status=1)

    assert sorted(done.stdout.split()) == ["1.0", "5.0", "5.1", "9.0"]
    assert "1 of 3 tasks failed\n" in done.stderr
    assert "task 5: exit code 1" in done.stderr
    assert f"slotyard retry {latest_job(shared).id}" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_cancels_the_job_and_shows_its_last_words(shared, number):
    script = "trap 'echo saved; exit' USR1; echo ready; while :; do sleep 0.05; done"

    with shared.spawn_cli("run", "--signal", "USR1", "--", "sh", "-c", script) as run:
        assert run.stdout.readline() == b"ready\n"
        run.send_signal(number)
        out, err = run.communicate(timeout=30)

    assert (run.returncode, out) == (130, b"saved\n")
    assert b"was cancelled" in err
    assert latest_job(shared).status().state == "CANCELED"


def test_second_interrupt_stops_waiting_for_a_stubborn_task(shared, tmp_path):
    script = "trap '' TERM; echo ready; until test -e go; do sleep 0.02; done"

    with shared.spawn_cli("run", "--grace", "100s", "--", "sh", "-c", script, cwd=tmp_path) as run:
        try:
            assert run.stdout.readline() == b"ready\n"
            run.send_signal(signal.SIGINT)
            assert b"press Ctrl-C again" in run.stderr.readline()
            run.send_signal(signal.SIGINT)
            assert run.wait(30) == 130
            assert run.stderr.read().strip() == b""
            assert latest_job(shared).status().state == "CANCELLING"
        finally:
            (tmp_path / "go").touch()
            run.kill()


def test_closed_pipe_cancels_the_job_quietly(shared):
    with shared.spawn_cli("run", "--", "sh", "-c", "while echo y; do sleep 0.02; done") as run:
        assert run.stdout.readline() == b"y\n"
        run.stdout.close()
        assert (run.wait(30), run.stderr.read()) == (141, b"")

    assert state_at_end(latest_job(shared)) == "CANCELED"


def test_output_that_cannot_be_written_cancels_the_job(shared):
    with (
        open("/dev/full", "wb") as full,
        shared.spawn_cli("run", "sh", "-c", "echo y; sleep 100", stdout=full) as run,
    ):
        assert b"No space left on device" in run.communicate(timeout=30)[1]

    assert (run.returncode, state_at_end(latest_job(shared))) == (1, "CANCELED")


def test_closed_pipe_ends_a_listing_quietly(shared):
    reader, writer = os.pipe()
    os.close(reader)

    with shared.spawn_cli("nodes", stdout=writer) as listing:
        os.close(writer)
        assert (listing.wait(30), listing.stderr.read()) == (141, b"")


def test_array_has_a_progress_bar_on_a_terminal_which_is_erased_at_the_end(shared, tmp_path):
    script = "test {index} != 4 || until test -e go; do sleep 0.02; done; echo {index}"
    ours, theirs = pty.openpty()
    shown = b""

    with shared.spawn_cli("run", "--array", "1-4", "sh", "-c", script, cwd=tmp_path, stderr=theirs) as run:
        os.close(theirs)
        try:
            while b"3/4  3 finished, 1 running" not in shown:
                shown += os.read(ours, 4096)
        finally:
            (tmp_path / "go").touch()
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)
        assert sorted(run.stdout.read().split()) == [b"1", b"2", b"3", b"4"]

    assert run.returncode == 0
    assert ("█" * 18 + "░" * 6).encode() in shown
    assert shown.endswith(b"\r\x1b[K")


def test_run_says_why_it_is_waiting(shared):
    holder = shared.client().submit(Command(["sleep", "100"], resources={"licence": 1}))
    until(lambda: holder.status().tasks.get("RUNNING"))

    with shared.spawn_cli("run", "--resource", "licence=1", "--", "echo", "at last") as run:
        remark = run.stderr.readline()
        holder.cancel()
        assert run.communicate(timeout=30)[0] == b"at last\n"

    assert b"is waiting: a task needs 1 CPU, 1 licence" in remark


def test_sbatch_lines_get_a_warning_and_the_script_still_runs(shared, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --mem=16000\n#SBATCH -t 90\necho ran\n")

    done = shared.cli("run", "--", "sh", "job.sh", cwd=tmp_path)

    assert done.stdout == "ran\n"
    assert done.stderr.startswith("warning: job.sh has #SBATCH lines")
    assert "--memory 16000Mi" in done.stderr
    assert "--time 90m" in done.stderr
