"""What people type from habit with Slurm or Dask gets a pointer, and never a silent misreading."""

import pytest

from slotyard import Client, Command, Executor, InvalidRequest, JobFailed


def test_slurms_task_id_is_not_read_as_another_job(shared):
    assert "write 2 --task 5" in shared.cli("cancel", "2_5", status=2).stderr


def test_slurms_placeholders_and_a_script_without_its_directory_get_warnings(shared, tmp_path):
    (tmp_path / "job.sh").touch()
    warnings = shared.cli("submit", "--output", "slurm-%A_%a.out", "job.sh", cwd=tmp_path).stderr
    assert "{job} and {index}" in warnings
    assert "write ./job.sh" in warnings


def test_cancel_goes_on_past_an_unknown_id(shared):
    job = shared.client().submit(Command(["sleep", "600"]))
    assert "there is no job 999999" in shared.cli("cancel", 999999, job.id, status=1).stderr
    with pytest.raises(JobFailed, match="cancelled"):
        job.wait(30)


def test_retry_keeps_what_the_failed_run_wrote_to_its_output_file(shared, tmp_path):
    job = shared.client().submit(Command("echo $SLOTYARD_JOB_ID; exit 3", output=tmp_path / "out"))
    with pytest.raises(JobFailed):
        job.wait(30)
    again = job.retry()
    with pytest.raises(JobFailed):
        again.wait(30)
    assert (tmp_path / "out").read_text() == f"{job.id}\n{again.id}\n"


def test_addresses_and_futures_in_dasks_places_are_explained(shared):
    with pytest.raises(InvalidRequest, match="address="):
        Client("tcp://127.0.0.1:8786")
    with pytest.raises(TypeError, match="client=Client"):
        Executor("127.0.0.1:8786")
    with Executor(client=shared.client()) as pool, pytest.raises(TypeError, match=r"send its result\(\)"):
        pool.submit(abs, pool.submit(abs, 1)).result(30)
