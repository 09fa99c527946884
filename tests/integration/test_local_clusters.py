"""Clusters on one machine: the temporary one, LocalCluster, and `slotyard up`."""

import hashlib
import json
import os
import signal
import socket
import tempfile
from contextlib import suppress

import psutil
import pytest

from slotyard import Client, ClusterUnavailable, Command, InvalidRequest, LocalCluster
from tests.cluster import Cluster
from tests.pods import as_text, container, pod
from tests.queues import queue, write_queues
from tests.support import is_alive, lines_of, until


@pytest.fixture
def machine(tmp_path):
    """A command line with no cluster, whose temporary files go to `tmp_path/tmp`."""
    (tmp_path / "tmp").mkdir()
    bare = Cluster(tmp_path)
    del bare.env["SLOTYARD_ACCESS"]
    bare.env["TMPDIR"] = str(tmp_path / "tmp")
    return bare


def processes_of(machine):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR") == machine.env["TMPDIR"]:
                found.append(process)
    return found


def leftovers(machine):
    return processes_of(machine) + os.listdir(machine.env["TMPDIR"])


def test_run_without_a_cluster_uses_a_temporary_one_and_leaves_nothing(machine, tmp_path):
    names = [f"file {number}" for number in range(20)]
    for name in names:
        (tmp_path / name).write_text(name)
    (tmp_path / "files.txt").write_text("\r\n".join(names))

    done = machine.cli("run", "--each-line", "files.txt", "--", "sha256sum", "{entry}")

    expected = [f"{hashlib.sha256(name.encode()).hexdigest()}  {name}" for name in names]
    assert sorted(done.stdout.splitlines()) == sorted(expected)
    assert done.stderr == "slotyard: no cluster found, so using a temporary one on this machine\n"
    assert leftovers(machine) == []
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_temporary_cluster_leaves_nothing_when_its_owner_is_signalled(machine, number):
    script = "mkdir -p a/b; chmod 0 a; echo ready; sleep 100"

    with machine.spawn_cli("run", "--upload", "--", "sh", "-c", script) as run:
        assert run.stdout.readline() == b"ready\n"
        assert len(leftovers(machine)) >= 6
        run.send_signal(number)
        run.communicate(timeout=60)

    until(lambda: not leftovers(machine), 0 if number == signal.SIGINT else 60)


def test_only_run_starts_a_cluster(machine):
    done = machine.cli("submit", "--", "true", status=3)

    assert "no cluster" in done.stderr
    assert "slotyard up" in done.stderr


def test_local_cluster_runs_jobs_and_ends_them_when_it_closes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("SLOTYARD_ADDRESS", "meant for another cluster")
    monkeypatch.setenv("SLOTYARD_OPT_MEMORY", "meant for another cluster")
    with pytest.raises(InvalidRequest, match="slots"):
        LocalCluster(slots=0)
    with pytest.raises(InvalidRequest, match=r"absent\.yaml"):
        LocalCluster(0, queues=tmp_path / "absent.yaml")
    monkeypatch.chdir(tmp_path)
    write_queues(tmp_path / "queues.yaml", queue("ml"))

    with LocalCluster(taskmanagers=2, slots=3, queues="queues.yaml") as cluster, cluster.client() as client:
        assert "root.ml" in [each.name for each in client.queues()]
        assert [(node.name, node.slots) for node in client.nodes()] == [("local-1", 3), ("local-2", 3)]
        client.submit(Command("echo $$ >> pids; exec sleep 100", array=range(6), cwd=tmp_path))
        until(lambda: len(lines_of(tmp_path / "pids")) == 6)

    assert not any(is_alive(int(pid)) for pid in lines_of(tmp_path / "pids"))
    assert sorted(os.listdir(tmp_path)) == ["pids", "queues.yaml"]
    cluster.close()


def test_up_and_down_keep_jobs_and_leave_no_process(machine, tmp_path):
    access = tmp_path / "home" / "access.json"
    try:
        assert "with 2 TaskManagers" in machine.cli("up", "--taskmanagers", 2, "--slots", 3).stderr
        assert "already up" in machine.cli("up").stderr
        assert [node["slots"] for node in machine.json("nodes")] == [3, 3]
        with Client(access) as client:
            job = client.submit(Command('test "$SLOTYARD_ATTEMPT" != 0 || sleep 100', scratch=True))
            until(lambda: job.status().tasks == {"RUNNING": 1})
        kept = access.read_text()

        machine.cli("down")

        assert processes_of(machine) == []
        assert not access.exists()
        (tmp_path / "kept.json").write_text(kept)
        with Client(tmp_path / "kept.json") as client, pytest.raises(ClusterUnavailable):
            client.nodes()
        machine.cli("up")
        assert access.read_text() == kept
        machine.cli("wait", job.id)
    finally:
        machine.cli("down")
    assert "no cluster" in machine.cli("down").stderr


def test_up_takes_queues_and_keeps_a_shim_whose_pods_return_after_down(machine, tmp_path):
    (tmp_path / "bad.yaml").write_text(
        "partitions:\n- nmae: default\n  queues:\n  - name: a\n    parnet: true\n"
    )
    refused = machine.cli("up", "--queues", "bad.yaml", status=2).stderr
    assert "bad.yaml:2: " in refused and "bad.yaml:5: " in refused
    assert not (tmp_path / "home").exists()
    write_queues(tmp_path / "queues.yaml", queue("ml"))
    main = container("echo $$$$ >> pids; exec sleep 100", workingDir=str(tmp_path))
    up = ("up", "--queues", "queues.yaml", "--cluster-id", "lab")
    try:
        assert "stay in force" not in machine.cli(*up).stderr
        assert (
            machine.cli("apply", "-f", "-", input=as_text(pod("p", main, labels={"queue": "ml"}))).stderr
            == ""
        )
        (pid,) = until(lambda: lines_of(tmp_path / "pids"))
        assert [(each["partition"], each["queue"]) for each in machine.json("apps")] == [
            ("[lab]default", "root.ml")
        ]

        os.kill(json.loads((tmp_path / "home" / "up.json").read_text())["shim"][0], signal.SIGKILL)
        until(lambda: machine.cli("shim", "--check", status=None).returncode == 3)
        assert "the shim had stopped" in machine.cli("up").stderr
        assert is_alive(int(pid))
        machine.cli("config", "apply", write_queues(tmp_path / "later.yaml", queue("ml"), queue("web")))

        machine.cli("down")
        assert processes_of(machine) == []
        assert "the queues applied since stay in force" in machine.cli(*up).stderr
        until(lambda: len(lines_of(tmp_path / "pids")) == 2)
    finally:
        machine.cli("down")


def test_access_file_of_a_silent_cluster_is_neither_bypassed_nor_replaced(machine, tmp_path, closed_port):
    (tmp_path / "home").mkdir()
    content = f'{{"address": "127.0.0.1:{closed_port}", "token": "theirs"}}'
    (tmp_path / "home" / "access.json").write_text(content)

    assert "does not answer" in machine.cli("run", "--", "true", status=3).stderr
    assert "is for another cluster" in machine.cli("up", status=1).stderr
    machine.cli("down")

    assert (tmp_path / "home" / "access.json").read_text() == content


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]
