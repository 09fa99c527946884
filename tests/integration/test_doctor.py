"""`slotyard doctor` against faults that are really there."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from slotyard import Command
from slotyard.wire.access import Access, read_access
from slotyard.wire.serving import own_certificate
from slotyard_cli.checkup import reach
from tests.cluster import SLOTYARD, Daemon
from tests.integration.tenants import SharedCluster, open_directory
from tests.integration.test_submitter_code import find_other_python
from tests.integration.test_wrong_clocks import WallClock
from tests.network import Forwarder, Network, reach_through, start_with_tls
from tests.standbys import Standbys
from tests.support import require, until


class Findings(list):
    def of(self, check, level, node=None):
        """The messages and fixes, as one text."""
        return "\n".join(
            f"{each['message']}\n{each['fix']}"
            for each in self
            if (each["check"], each["level"]) == (check, level) and (node is None or node in each["nodes"])
        )


def doctor(cluster, *flags, **options):
    answer = cluster.json("doctor", *flags, **options)
    assert answer["ok"] == (not options.get("status"))
    assert all(each["fix"] for each in answer["findings"] if each["level"] in ("error", "warning"))
    return Findings(answer["findings"])


def test_no_access_file_and_a_closed_port_are_no_cluster(cluster):
    assert "slotyard up" in doctor(cluster, status=3).of("access", "error")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        Access(f"127.0.0.1:{closed.getsockname()[1]}", "token").save(file := cluster.directory / "a.json")
        file.chmod(0o644)
        text = cluster.cli("doctor", "--access", file, status=3).stdout
    assert "refused the connection" in text and f"fix: chmod 600 {file}" in text
    assert text.endswith("1 error, 1 warning\n")


@pytest.mark.slow
def test_dashboard_that_is_slow_to_load_is_waited_for(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "sys.addaudithook(lambda event, what: event == 'import' and what[0] == 'aiohttp' and time.sleep(4))\n"
    )
    cluster.start_jobmanager(env={"PYTHONPATH": tmp_path})
    assert "answers" in doctor(cluster).of("dashboard", "ok")


def test_silent_dashboard_is_told_from_one_out_of_reach(monkeypatch):
    monkeypatch.setattr(reach, "DASHBOARD_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        found = reach.check_dashboard(f"http://127.0.0.1:{silent.getsockname()[1]}", "")
    assert "took the connection, and then timed out after 0.1 s" in found.message


def test_with_no_jobmanager_no_check_of_the_dashboard_is_left_running_at_exit(cluster):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as dashboard:
        closed.bind(("127.0.0.1", 0))
        address, url = (f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, dashboard))
        replace(Access(address, "token"), dashboard=f"http://{url}").save(
            file := cluster.directory / "a.json"
        )
        doctor(cluster, "--access", file, status=3)
        assert not select.select([dashboard], [], [], 0)[0]


def test_a_mistaken_flag_is_bad_usage(shared):
    assert "no node 'lab9'" in shared.cli("doctor", "--node", "lab9", status=2).stderr
    assert "not a directory" in shared.cli("doctor", "--dir", "nowhere", status=2).stderr


@pytest.mark.slow
def test_a_plain_user_finds_a_sound_cluster_sound_and_leaves_nothing(shared, tmp_path):
    (odd := tmp_path / "it's $(a) {index}\nb").mkdir()
    found = doctor(shared, "--dir", odd, as_user=shared.admit("ada"))
    assert [each for each in found if each["level"] != "ok" and each["check"] != "enforcement"] == []
    assert "answers" in found.of("dashboard", "ok")
    for node in ("node1", "node2"):
        assert f"{odd} is shared" in found.of("directory", "ok", node)
        assert sys.executable in found.of("python", "ok", node)
        assert found.of("network", "ok", node)
    assert not list(odd.iterdir()) and not shared.client().jobs(ended=0)


@pytest.mark.slow
def test_a_full_node_and_a_queue_that_refuses_or_is_full_are_not_checked(cluster):
    (queues := cluster.directory / "queues.yaml").write_text(
        "partitions:\n- name: default\n  queues:\n  - name: root\n    submitacl: '*'\n    queues:\n"
        "    - {name: default}\n    - {name: one, maxapplications: 1}\n"
    )
    cluster.start(2, 1, jobmanager_flags=("--queues", queues))
    client = cluster.client()
    busy = client.submit(Command(["sleep", "300"], queue="one", require={"kubernetes.io/hostname": "node1"}))
    until(lambda: busy.status().allocations)
    found = doctor(cluster, "--queue", "one")
    assert "all its CPUs are held" in found.of("probe", "not-checked", "node1")
    assert "would have to wait" in found.of("probe", "not-checked", "node2")
    assert [job.id for job in client.jobs(ended=0)] == [busy.id]
    found = doctor(cluster, "--queue", "root.a.b")
    assert "refused" in (refusal := found.of("probe", "not-checked", "node2")) and "--access" in refusal
    assert found.of("directory", "not-checked", "node2")


@pytest.mark.slow
def test_a_node_that_runs_no_task_as_this_user_is_not_at_fault():
    with open_directory() as directory, closing(SharedCluster(directory)) as site:
        site.start_jobmanager()
        site.start_node("node1")
        for flags in ((), ("--access", site.admit("no-such-account"))):
            assert "--access FILE" in doctor(site, *flags).of("probe", "not-checked", "node1")


@pytest.mark.slow
def test_ctrl_c_and_a_node_that_hangs_leave_no_marker_and_no_probe(cluster, tmp_path):
    client, directory = cluster.start().client(), tmp_path / "data"
    directory.mkdir()
    cluster.taskmanagers["node1"].signal(signal.SIGSTOP)
    with cluster.spawn_cli("doctor", "--dir", directory) as running:
        until(lambda: client.jobs(ended=0))
        assert list(directory.iterdir())
        running.send_signal(signal.SIGINT)
        assert running.wait(30) == 130
    assert "did not end" in doctor(cluster, "--dir", directory).of("probe", "not-checked", "node1")
    cluster.taskmanagers["node1"].signal(signal.SIGCONT)
    until(lambda: [job.state for job in client.jobs()] == ["CANCELED"] * 2)
    assert not list(directory.iterdir())


@pytest.mark.slow
def test_the_ways_of_not_reaching_a_jobmanager_are_told_apart(cluster):
    start_with_tls(cluster).await_nodes()
    access, file = read_access(cluster.access), cluster.directory / "changed.json"

    def changed(status, **fields):
        replace(access, **fields).save(file)
        return doctor(cluster, "--access", file, status=status)

    assert "TLS handshake" in changed(3, ca=own_certificate(cluster.directory / "other.pem", "head")[1]).of(
        "jobmanager", "error"
    )
    assert "wants TLS" in changed(3, ca="").of("jobmanager", "error")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gone = f"127.0.0.1:{closed.getsockname()[1]}"
        found = changed(0, standbys=(gone,), dashboard=f"https://{gone}")
    assert f"{gone} refused" in found.of("jobmanager", "warning")
    assert f"{gone} refused" in found.of("dashboard", "warning")
    assert "no node" in found.of("nodes", "warning")
    assert changed(0, dashboard=access.dashboard.replace("head.invalid", "127.0.0.1")).of("dashboard", "ok")
    revoked = cluster.admit("ada")
    cluster.cli("access", "revoke", "ada")
    assert "revoked" in doctor(cluster, as_user=revoked, status=3).of("token", "error")
    cluster.jobmanager.signal(signal.SIGSTOP)
    assert "timed out" in doctor(cluster, status=3).of("jobmanager", "error")


@pytest.mark.slow
def test_wrong_clocks_other_versions_a_watchdog_and_a_lost_node(cluster, tmp_path):
    cluster.start(1, 1)
    cluster.start_taskmanager("late", "--slots", 1, env=WallClock(tmp_path / "late", "-10m").env, wait=False)
    older = "import slotyard, slotyard_cli.main as m; slotyard.__version__ = '0.0.9'; m.main()"
    flags = [
        "--name",
        "old",
        "--slots",
        "1",
        "--enforcement",
        "watchdog",
        "--state-dir",
        str(tmp_path / "old"),
    ]
    command = [sys.executable, "-P", "-c", older, "taskmanager", *flags]
    cluster.taskmanagers["old"] = Daemon(tmp_path, "old", command, cluster.env).start()
    cluster.await_nodes("late", "old")
    cluster.taskmanagers["node1"].kill()
    client = cluster.client()
    until(lambda: any(node.state == "DEAD" for node in client.nodes()))
    until(lambda: any(node.clock_skew < -500 for node in client.nodes()))
    found = doctor(cluster, env=WallClock(tmp_path / "here", "+1h").env)
    assert "behind" in found.of("clocks", "warning", "late") and not found.of("clocks", "warning", "old")
    assert "this machine's clock is 1h" in found.of("clocks", "warning")
    assert "0.0.9" in found.of("versions", "warning", "old") and not found.of("versions", "warning", "late")
    assert "does not limit CPUs" in found.of("enforcement", "warning", "old")
    assert "dead" in found.of("nodes", "warning", "node1")


@pytest.mark.slow
def test_a_node_whose_tasks_may_still_run_is_an_error(cluster):
    client = cluster.start(1, 1).client()
    job = client.submit(Command(["sleep", "600"]))
    until(lambda: job.status().tasks.get("RUNNING"))
    # A closed connection is given 5 s, which doctor may outlast. After a restart it is the whole timeout.
    cluster.jobmanager.kill()
    cluster.taskmanagers["node1"].kill()
    cluster.start_jobmanager("--heartbeat-timeout", "5m")

    assert "disconnected" in doctor(cluster, status=1).of("nodes", "error", "node1")


@pytest.mark.slow
def test_hosts_that_do_not_share_directories_an_interpreter_or_a_network(cluster, tmp_path):
    require(os.path.exists("/usr/bin/python3"), "/usr/bin/python3")
    paths = {name: tmp_path / name for name in ("shared", "own", "read-only", "home/ada")}
    for path in paths.values():
        path.mkdir(parents=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "home/env"], check=True)
    with (
        Network(tmp_path, "head", "good", "bad") as network,
        Forwarder(("127.0.0.1", 7070), dial_from=network["head"]) as forwarder,
    ):
        bad = network["bad"]
        bad.run("mount", "-t", "tmpfs", "none", paths["own"])
        bad.run("mount", "-t", "tmpfs", "none", tmp_path / "home")
        bad.run("mount", "--bind", "-o", "ro", paths["read-only"], paths["read-only"])
        cluster.start_jobmanager(
            "--host", "0.0.0.0", "--port", 7070, prefix=network["head"].prefix, wait=False
        )
        reach_through(cluster, forwarder.address)
        cluster.start_taskmanager("good", "--slots", 1, prefix=network["good"].prefix, wait=False)
        cluster.start_taskmanager("bad", "--slots", 1, "--advertise", "127.0.0.1", prefix=bad.prefix)
        cluster.await_nodes("good")
        python, env = tmp_path / "home/env/bin/python", cluster.env | {"PYTHONPATH": ":".join(sys.path)}

        def from_head(*flags, status):
            done = network["head"].run(
                python, *SLOTYARD[1:], "doctor", "--json", *flags, env=env, status=status
            )
            return Findings(json.loads(done.stdout)["findings"])

        found = from_head(*(f"--dir={path}" for path in paths.values()), status=1)
        alone = from_head("--node", "bad", "--dir", paths["shared"], status=0)
    assert all(f"{path} is shared" in found.of("directory", "ok", "good") for path in paths.values())
    assert f"{paths['own']} is another directory" in found.of("directory", "error", "bad")
    assert f"{paths['home/ada']} is not there" in found.of("directory", "error", "bad")
    assert f"{paths['read-only']} is shared, but" in found.of("directory", "warning", "bad")
    assert f"{python} is not there" in found.of("python", "warning", "bad") and found.of(
        "python", "ok", "good"
    )
    assert "good cannot reach its data address, 127.0.0.1" in found.of("network", "error", "bad")
    assert "--advertise" in found.of("network", "error", "bad")
    assert found.of("network", "ok", "good") and not found.of("probe", "not-checked")
    assert "loopback" in alone.of("network", "warning", "bad")
    assert not any("good" in each["nodes"] for each in alone)
    assert not [file for path in paths.values() for file in path.iterdir()]


@pytest.mark.slow
def test_a_drained_node_and_a_sample_of_the_rest(cluster):
    cluster.start(3, 1).cli("drain", "node3", "--reason", "new disk")
    one_only = "import slotyard_cli.diagnosing as d, slotyard_cli.main as m; d._SAMPLE = 1; m.main()"
    command = [sys.executable, "-P", "-c", one_only, "doctor", "--json"]
    output = subprocess.check_output(command, env=cluster.env, cwd=cluster.directory)
    found = Findings(json.loads(output)["findings"])
    assert "1 of 2 nodes" in found.of("probe", "not-checked") and len(cluster.client().jobs()) == 1
    drained = doctor(cluster, "--node", "node3").of("nodes", "warning", "node3")
    assert "new disk" in drained and "slotyard resume node3" in drained


@pytest.mark.slow
def test_standbys_that_only_the_leader_names(cluster, postgres):
    with closing(Standbys(cluster, postgres.new_database())) as members:
        members.add()
        members.leader()
        address = members.access(standby := members.add()).address
        until(lambda: f"{address} stands by" in doctor(cluster).of("jobmanager", "ok"))
        through_standby = doctor(cluster, "--access", standby.state_dir / "access.json")
        assert through_standby.of("token", "ok") and not through_standby.of("dashboard", "warning")
        standby.kill()
        found = doctor(cluster, "--access", standby.state_dir / "access.json")
        assert f"{address} refused" in found.of("jobmanager", "warning")


@pytest.mark.slow
def test_another_python_at_the_same_path_or_none_is_an_error(cluster, tmp_path):
    other, minor = require(find_other_python(), "a second minor version of Python")
    cluster.start(1, 1)

    def python_errors(change):
        script = f"import platform, sys; {change}; import slotyard_cli.main as m; m.main()"
        command = [sys.executable, "-P", "-c", script, "doctor", "--json"]
        done = subprocess.run(command, env=cluster.env, cwd=tmp_path, capture_output=True)
        assert done.returncode == 1, done.stderr
        return Findings(json.loads(done.stdout)["findings"]).of("python", "error", "node1")

    assert f"is Python {minor}" in python_errors(f"sys.executable = {str(other)!r}")
    newer = "sys.executable = '/nowhere/python'; platform.python_version = lambda: '3.99.0'"
    assert "is not there, and the node's own Python is" in python_errors(newer)
