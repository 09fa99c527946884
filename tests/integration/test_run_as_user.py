"""With `--run-as-user`, tasks have their submitter's identity and reach, and no more."""

import json
import os
import pwd
import resource
import shutil
import signal
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from slotyard import Command, Executor, Flow, JobFailed
from tests.integration.tenants import ANN, BOB, LAB, SharedCluster, open_directory
from tests.integration.yards import Yard
from tests.pods import as_text, container, pod
from tests.queues import usage
from tests.shuffles import COUNTS, NUMBERS, crossing
from tests.support import is_alive, lines_of, require, until

pytestmark = pytest.mark.slow

SECRET = "only-root-knows"


@pytest.fixture(scope="module")
def _site():
    with open_directory() as directory:
        cluster = SharedCluster(directory)
        try:
            cluster.start_jobmanager()
            for name in ("node1", "node2"):
                flags = ("--slots", 1, "--label", f"name={name}", "--log-limit", "256Ki")
                cluster.start_node(name, *flags, env={"ROOTS_OWN": SECRET}, wait=False)
            cluster.await_nodes("node1", "node2")
            yield cluster
        finally:
            cluster.close()


@pytest.fixture
def site(_site):
    """Two nodes of one CPU each."""
    yield _site
    with _site.client() as admin:
        for job in admin.jobs(ended=0):
            admin.job(job.id).cancel()
    for pattern in ("node?/partitions/*", "node?/slots/*"):
        until(lambda pattern=pattern: not list(_site.directory.glob(pattern)), what=f"{pattern} to go")


@pytest.fixture
def home(site, monkeypatch):
    """A directory of ANN's that others may read, and the current one."""
    directory = Path(tempfile.mkdtemp(dir=site.directory))
    directory.chmod(0o755)
    shutil.chown(directory, ANN)
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def vault(site):
    """A directory of root's that all may enter, with a file that only root may read."""
    directory = Path(tempfile.mkdtemp(dir=site.directory))
    directory.chmod(0o755)
    (directory / "secret").touch(0o600)
    (directory / "secret").write_text(SECRET)
    yield directory
    info = (directory / "secret").stat()
    assert (os.listdir(directory), (directory / "secret").read_text()) == (["secret"], SECRET)
    assert (info.st_uid, info.st_mode & 0o777, directory.stat().st_mode & 0o777) == (0, 0o600, 0o755)


def credentials(status):
    fields = dict(line.split(":", 1) for line in status.splitlines() if ":" in line)
    return {name: fields[name].split() for name in ("Uid", "Gid", "Groups", "CapPrm", "CapAmb", "NoNewPrivs")}


def credentials_of(user):
    entry = pwd.getpwnam(user)
    groups = sorted({*os.getgrouplist(user, entry.pw_gid), *([LAB] if user == ANN else [])})
    return {
        "Uid": [str(entry.pw_uid)] * 4,
        "Gid": [str(entry.pw_gid)] * 4,
        "Groups": list(map(str, groups)),
        "CapPrm": ["0" * 16],
        "CapAmb": ["0" * 16],
        "NoNewPrivs": ["1"],
    }


def readable_by(site, user, paths):
    script = 'for f; do if cat "$f" >/dev/null 2>&1; then echo "$f"; fi; done'
    job = site.client_of(user).submit(Command(["sh", "-c", script, "sh", *map(str, paths)], scratch=True))
    job.wait(60)
    return set(map(Path, job.logs().splitlines()))


def test_a_command_has_its_submitters_ids_and_groups_and_no_way_back(site):
    for user in (ANN, BOB):
        status = site.run(user, "cat /proc/self/status >> /dev/stdout").stdout

        assert credentials(status) == credentials_of(user)
        assert not int(status.split("SigIgn:")[1].split()[0], 16) & 1 << signal.SIGTERM - 1


def test_calls_and_their_large_values_belong_to_the_submitter(site, home):
    def call(data):
        return Path("/proc/self/status").read_text(), data * 2

    with Executor(client=site.client_of(ANN)) as pool:
        status, doubled = pool.submit(call, data := os.urandom(2 << 20)).result(60)

    assert (credentials(status), doubled) == (credentials_of(ANN), data * 2)


@pytest.mark.parametrize("strategy", ["pipelined-region", "eager"])
def test_a_dataflow_shuffles_between_nodes_as_its_submitter(site, home, strategy):
    counts = crossing(home, strategy=strategy).map(lambda pair: (os.getuid(), pair))
    (arrivals,) = home.iterdir()
    shutil.chown(arrivals, ANN)

    users, pairs = zip(*counts.collect(site.client_of(ANN)), strict=True)

    assert (set(users), dict(pairs)) == ({pwd.getpwnam(ANN).pw_uid}, COUNTS)


def test_a_stream_writes_its_output_and_checkpoints_as_its_submitter(site, home):
    flow = Flow("stream", mode="streaming", parallelism=1, checkpoint_dir=home / "checkpoints")
    flow.from_iterable(range(5)).key_by(lambda number: 0).count().map(str).write_text(home / "out")

    site.client_of(ANN).submit(flow).wait(60)

    assert sum(len(lines_of(part)) for part in home.glob("out/part-*")) == 5
    assert {path.owner() for path in (home / "checkpoints", *home.rglob("*"))} == {ANN}


def test_a_container_runs_as_whoever_applied_its_pod_and_has_none_of_roots_environment(site, home):
    script = "cat /proc/self/status > status; env > next; mv next env"
    manifest = pod("who", container(script, workingDir=str(home)), restartPolicy="Never")
    (home / "pod.yaml").write_text(as_text(manifest))
    yard = Yard(site)
    try:
        yard.start_shim()
        yard.await_shim()
        site.cli("apply", "-f", home / "pod.yaml", as_user=site.token_of(ANN))
        until((home / "env").exists)
        yard.delete("default/pod/who")
        # A shim that stops before it has released the pod leaves the node's only CPU taken.
        with site.client() as admin:
            until(lambda: not usage(admin))
    finally:
        yard.close()

    assert credentials((home / "status").read_text()) == credentials_of(ANN)
    assert {f"USER={ANN}", f"HOME={pwd.getpwnam(ANN).pw_dir}"} <= set(lines_of(home / "env"))
    assert SECRET not in (home / "env").read_text()


@pytest.mark.parametrize(
    ("user", "cause"), [("no-such-person", "has no account there"), ("root", "start its TaskManager with")]
)
def test_a_stranger_and_root_are_told_why_nothing_ran(site, home, user, cause):
    assert cause in site.run(user, "touch ran", cwd=home, status=None).stderr
    assert not (home / "ran").exists()


def test_one_users_failed_launches_do_not_keep_others_from_the_nodes(site):
    with pytest.raises(JobFailed):
        site.client_of("no-such-person").submit(Command(["true"], array=range(60), scratch=True)).wait(60)

    site.client_of(BOB).submit(Command(["true"], gang=2, scratch=True)).wait(8)


def test_a_node_that_cannot_launch_stands_aside_until_its_own_probe_passes():
    with open_directory() as directory, closing(SharedCluster(directory)) as cluster:
        cluster.start_jobmanager()
        daemon, admin = cluster.start_node("node1", "--slots", 1), cluster.client()
        cluster.client_of(ANN).submit(Command(["true"], scratch=True)).wait(60)
        (parent,) = psutil.Process(daemon.pid).children()
        usual = parent.rlimit(resource.RLIMIT_NOFILE)
        parent.rlimit(resource.RLIMIT_NOFILE, (parent.num_fds() + 1, usual[1]))
        job = cluster.client_of(BOB).submit(Command(["id", "-un"], scratch=True))
        until(lambda: "cannot launch a task of its own" in str(admin.nodes()[0].warnings))
        job.cancel()

        parent.rlimit(resource.RLIMIT_NOFILE, usual)

        assert cluster.run(BOB, "id -un", "--scratch").stdout == f"{BOB}\n"
        until(lambda: not list(directory.glob("node1/slots/*")), what="the probe's files to go")


def test_nothing_of_a_running_job_or_of_the_daemons_can_be_read_by_another_user(site, home):
    def hold(data):
        print("a private line", flush=True)
        Path(os.environ["SLOTYARD_SCRATCH"], "notes").write_text("private")
        (home / "pid").write_text(f"{os.getpid()} {os.getppid()}\n")
        while not (home / "go").exists():
            time.sleep(0.02)

    (home / "code.py").write_text("private = True\n")
    with Executor(client=site.client_of(ANN), upload=True) as pool:
        try:
            held = pool.submit(hold, os.urandom(2 << 20))
            runner, keeper = until(lambda: lines_of(home / "pid"))[0].split()
            log = until(lambda: list(site.directory.glob(f"node?/jobs/*/{pool.job.id}/logs/*/*")))[0]
            files = [path for path in site.directory.glob("node?/**/*") if path.is_file()]
            files += [site.access, *site.access.parent.glob("*"), Path(f"/proc/{runner}/environ")]
            files += [Path(f"/proc/{pid}/environ") for pid in (keeper, site.taskmanagers["node1"].pid)]
            by_others, by_owner = (readable_by(site, user, files) for user in (BOB, ANN))
        finally:
            (home / "go").touch()
        held.result(60)

    assert by_others == set()
    assert {"notes", "code.py", "allocation.json", "environ"} <= {path.name for path in by_owner}
    assert any(path.parent.name == "blobs" for path in by_owner)
    assert not by_owner & {log, site.access, Path(f"/proc/{keeper}/environ")}


def test_partitions_are_private(site, home):
    def wait_for_go(numbers):
        while os.environ["SLOTYARD_TASK_INDEX"] == "1" and not (home / "go").exists():
            time.sleep(0.02)
        return numbers

    flow = Flow("held", parallelism=2)
    counts = flow.from_iterable(NUMBERS).map_batches(wait_for_go).key_by(lambda number: number % 7).count()
    counts.map(str).write_text(home / "out")
    job = site.client_of(ANN).submit(flow)
    (partition,) = until(lambda: list(site.directory.glob("node?/partitions/*/*")))
    assert [readable_by(site, user, [partition]) for user in (ANN, BOB)] == [{partition}, set()]

    (home / "go").touch()
    job.wait(60)


@pytest.mark.parametrize("kind", ["link", "fifo", "directory"])
def test_a_result_that_is_not_a_plain_file_is_not_sent(site, home, vault, kind):
    def call():
        from slotyard.blobs import BlobWriter

        def finish(self, finish=BlobWriter.finish):
            path = self._partial.with_name(name := finish(self))
            path.unlink()
            makers = {"link": lambda it: it.symlink_to(vault / "secret"), "fifo": os.mkfifo}
            makers.get(kind, os.mkdir)(path)
            return name

        BlobWriter.finish = finish
        return bytes(2 << 20)

    with Executor(client=site.client_of(ANN)) as pool:
        assert "it is not a plain file" in str(pool.submit(call).exception(60))


def test_directories_and_output_files_are_reached_as_the_user(site, home, vault):
    (home / "link").symlink_to(vault / "secret")
    (home / "closed").mkdir(0o700)
    (home / "closed" / "inner").mkdir(0o755)
    client = site.client_of(ANN)

    for options in (
        {"output": vault / "new"},
        {"output": vault / "deeper" / "new"},
        {"output": home / "link"},
        {"cwd": home / "closed" / "inner"},
    ):
        with pytest.raises(JobFailed, match="Permission denied"):
            client.submit(Command(["echo", "written"], **options)).wait(60)
    client.submit(Command(["echo", "written"], output=home / "made" / "out")).wait(60)

    assert (home / "made" / "out").read_text() == "written\n"
    assert {(home / "made").owner(), (home / "made" / "out").owner()} == {ANN}


def test_an_upload_is_the_users_and_clean_up_follows_no_link(site, home, vault):
    (home / "inner").mkdir()
    (home / "inner" / "out").symlink_to(vault)
    script = f"""stat -c %U . inner inner/out; touch new; S=$SLOTYARD_SCRATCH; ls -A $S
        mkdir -p $S/a/b; ln -s {vault} $S/a/link; chmod 0 $S/a; mv $S $S.old$$; ln -s {vault} $S"""

    job = site.client_of(ANN).submit(Command(["sh", "-ec", script], upload=True, array=range(3), throttle=1))
    job.wait(60)

    assert [job.logs(task).split() for task in range(3)] == [[ANN] * 3] * 3


def test_a_task_can_neither_signal_its_keeper_nor_leave_its_cgroups(site):
    node = site.client().nodes()[0]
    require(node.enforcement == "cgroup-v1", "cgroups of version 1")
    script = """kill -0 $PPID && echo signalled
        G=/sys/fs/cgroup/memory$(grep :memory: /proc/self/cgroup | cut -d: -f3)
        [ -e $G ] || G=$(find /sys/fs/cgroup/memory/ -name ${G##*/})
        echo $$ > $G/../tasks && echo left
        echo -1 > $G/memory.memsw.limit_in_bytes && echo raised
        echo -1 > $G/memory.limit_in_bytes && echo raised
        mkdir $G/inner && echo divided
        cat $G/memory.limit_in_bytes"""

    assert site.run(ANN, script, "--memory", "64Mi").stdout == f"{64 << 20}\n"


def test_a_task_hears_of_a_resize_logs_past_the_limit_and_is_stopped(site, home):
    script = """seq 200000; cat $SLOTYARD_ALLOCATION_FILE > before
        while cmp -s before $SLOTYARD_ALLOCATION_FILE; do sleep 0.02; done; cp $SLOTYARD_ALLOCATION_FILE after
        setsid sleep 300 & echo $! > pid; wait"""
    job = site.client_of(ANN).submit(Command(["sh", "-c", script], memory="64Mi"))
    until(lambda: lines_of(home / "before"))

    job.resize(memory="128Mi")
    (pid,) = until(lambda: lines_of(home / "pid"))
    job.cancel()

    until(lambda: not is_alive(int(pid)), 10)
    assert json.loads((home / "after").read_text())["memory"] == 128 << 20
    assert job.logs().endswith("\n200000\n")
