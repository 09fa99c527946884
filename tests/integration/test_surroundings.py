"""The directory, environment and output file that a command runs with."""

import json
import os
import stat
import sys

import pytest

from slotyard import Command, JobFailed

THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
REPORT = """
import json, os, sys
open("made", "w").close()
print(json.dumps({"python": sys.executable, "cwd": os.getcwd(), "env": dict(os.environ)}))
"""


def variables(output):
    return dict(each.split("=", 1) for each in output.split("\0") if each)


def output_of(cluster, *arguments, **options):
    job = cluster.client().submit(Command(*arguments, **options))
    job.wait(30)
    return job.logs()


def test_task_gets_the_submitters_surroundings_and_not_the_daemons(cluster, tmp_path):
    for name in THREAD_COUNTS:
        cluster.env.pop(name, None)
    cluster.start_jobmanager(wait=False)
    cluster.start_taskmanager("node1", "--slots", 2, env={"DAEMON_ONLY": "x", "OMP_NUM_THREADS": "64"})
    work, python = tmp_path / "my project", tmp_path / "venv/bin/python"
    work.mkdir()
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    env = {
        "PATH": f"{python.parent}:{os.defpath}",
        "FOO": "1",
        "CUDA_VISIBLE_DEVICES": "7",
        "RANK": "5",
        "MKL_NUM_THREADS": "3",
    }

    flags = ("--cpus", 2, "--output", "logs/new/out.txt")
    done = cluster.cli("run", *flags, "--", "python", "-c", REPORT, cwd=work, env=env, umask=0o002)

    seen = json.loads(done.stdout)
    assert (seen["python"], seen["cwd"], seen["env"]["PWD"]) == (str(python), str(work), str(work))
    assert stat.S_IMODE((work / "made").stat().st_mode) == 0o664
    assert (seen["env"]["FOO"], seen["env"]["CUDA_VISIBLE_DEVICES"]) == ("1", "")
    assert not {"RANK", "DAEMON_ONLY"} & seen["env"].keys()
    assert [seen["env"][name] for name in THREAD_COUNTS] == ["2", "3", "2", "2"]
    assert (work / "logs/new/out.txt").read_text() == done.stdout

    for away in ("--scratch", "--upload"):
        seen = variables(cluster.cli("run", away, "--", "env", "-0", cwd=work, env=env).stdout)
        assert (seen["DAEMON_ONLY"], seen["OMP_NUM_THREADS"]) == ("x", "1")
        assert not {"FOO", "SLOTYARD_ACCESS", "SLOTYARD_HOME"} & seen.keys()


def test_missing_directory_fails_the_task_and_names_the_ways_out(shared, tmp_path):
    absent = tmp_path / "absent"

    done = shared.cli("run", "--cwd", absent, "--require", "disk=hdd", "--", "pwd", status=1)

    assert done.stdout == ""
    for part in ("node node2", str(absent), "--upload", "--scratch"):
        assert done.stderr.count(part) == 1


def test_task_variables(shared):
    options = {"cpus": 0.5, "memory": "1Gi", "resources": {"licence": 1}, "clean_env": True}
    job = shared.client().submit(Command(["env", "-0"], entries=["a", "b c"], **options))
    job.wait(30)

    seen = variables(job.logs(1))

    assert seen.pop("SLOTYARD_SCRATCH").startswith("/")
    assert seen.pop("SLOTYARD_ALLOCATION_FILE").startswith("/")
    assert seen.pop("SLOTYARD_SLOT").isdecimal()
    assert len(seen.pop("SLOTYARD_JOURNAL_ID")) == 8
    assert {name: value for name, value in seen.items() if name.startswith("SLOTYARD_")} == {
        "SLOTYARD_JOB_ID": str(job.id),
        "SLOTYARD_TASK_INDEX": "1",
        "SLOTYARD_TASK_COUNT": "2",
        "SLOTYARD_ENTRY": "b c",
        "SLOTYARD_ATTEMPT": "0",
        "SLOTYARD_NODE": "node1",
        "SLOTYARD_CPUS": "0.5",
        "SLOTYARD_MEMORY": str(2**30),
    }
    grant = json.loads(output_of(shared, 'cat "$SLOTYARD_ALLOCATION_FILE"', **options))
    assert grant == {"cpus": 0.5, "memory": 2**30, "gpus": 0, "licence": 1}


def test_clean_env_passes_only_what_is_given_and_no_listing_shows_it(shared):
    flags = ("--clean-env", "--env", "KEY=hush=hush", "--env", "EMPTY=", "--env", "RANK=2")

    seen = variables(shared.cli("run", *flags, "--", "env", "-0", env={"FOO": "1"}).stdout)

    assert (seen["KEY"], seen["EMPTY"], seen["RANK"]) == ("hush=hush", "", "2")
    assert "FOO" not in seen
    assert "PATH" in seen
    assert "hush" not in repr(shared.client().jobs())
    assert not any(
        "hush" in daemon.log.read_text() for daemon in (shared.jobmanager, *shared.taskmanagers.values())
    )


def test_each_task_starts_with_an_empty_scratch_directory_which_is_then_removed(shared):
    script = 'test "$PWD" = "$SLOTYARD_SCRATCH" && ls -A && mkdir -p a/b && chmod 0 a && pwd'

    directories = output_of(shared, script, array=range(3), throttle=1, scratch=True).split()

    assert len(directories) == 3
    assert not any(map(os.path.exists, directories))


def test_output_files_are_named_by_task_and_keep_every_attempt(shared, tmp_path):
    (tmp_path / "a-0.log").write_text("from an earlier job\n")
    script = 'echo "out $SLOTYARD_ATTEMPT"; test "$SLOTYARD_ATTEMPT" = 1'

    output_of(shared, script, entries=["a", "b"], retries=1, cwd=tmp_path, output="{entry}-{index}.log")
    output_of(shared, "echo $SLOTYARD_TASK_INDEX >&2", array="1-20", cwd=tmp_path, output="all.log")

    assert (tmp_path / "a-0.log").read_text() == (tmp_path / "b-1.log").read_text() == "out 0\nout 1\n"
    assert sorted(map(int, (tmp_path / "all.log").read_text().split())) == list(range(1, 21))


def test_output_file_that_cannot_be_made_fails_the_task_before_it_starts(shared, tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(JobFailed, match=r"cannot write the output file file/out\.log"):
        output_of(shared, ["touch", "ran"], cwd=tmp_path, output="file/out.log")

    assert not (tmp_path / "ran").exists()


def test_relative_output_file_in_scratch_gets_a_warning(shared):
    done = shared.cli("submit", "--scratch", "--output", "out.log", "--", "true")

    assert "warning: out.log is in the scratch directory" in done.stderr


def test_task_has_no_input_no_ignored_signal_and_no_stray_descriptor(shared):
    assert output_of(shared, ["cat"]) == ""
    assert output_of(shared, "yes | head -1") == "y\n"
    assert output_of(shared, "ls /proc/$$/fd; true").split() == ["0", "1", "2"]


def test_names_that_are_not_utf8_reach_the_task_unchanged(shared, tmp_path):
    work = tmp_path / os.fsdecode(b"dossier-\xe9")
    work.mkdir()
    (work / os.fsdecode(b"caf\xe9.txt")).write_bytes(b"content \xff\n")
    (work / "list").write_bytes(b"caf\xe9.txt\n")
    script = os.fsdecode(b'cat "$1"; echo "$SLOTYARD_ENTRY" "$ODD" \xfd; basename "$PWD"')
    command = ("--each-line", "list", "--", "sh", "-c", script, "sh", "{entry}")

    done = shared.cli("run", *command, cwd=work, env={"ODD": os.fsdecode(b"\xfe")}, text=False)

    assert done.stdout == b"content \xff\ncaf\xe9.txt \xfe \xfd\ndossier-\xe9\n"
    job = shared.client().jobs(ended=1)[-1]
    assert job.directory.endswith("dossier-\\xe9")
    assert shared.json("tasks", job.id)[0]["entry"] == "caf\\xe9.txt"
    assert output_of(shared, ["cat", b"caf\xe9.txt"], cwd=work, upload=True) == "content \ufffd\n"
