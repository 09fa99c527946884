import os
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard.durations import parse_duration
from slotyard.sizes import parse_size
from slotyard_cli.sbatch import sbatch_warning


def advice(script, command=("./job.sh",)):
    """What the warning suggests for each directive."""
    with tempfile.TemporaryDirectory() as directory:
        with open(os.path.join(directory, "job.sh"), "wb") as file:
            file.write(script if isinstance(script, bytes) else script.encode())
        warning = sbatch_warning(command, directory)
    return warning and [line.rpartition("  ->  ")[2] for line in warning.split("\n")[1:]]


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("--job-name='my job'  # a remark", ["--name 'my job'"]),
        ("-c4 -a 1-100%10", ["--cpus 4", "--array 1-100%10"]),
        ("--output out/%A_%a.log", ["--output 'out/{job}_{index}.log'"]),
        ("-p gpu --nice=20 -N1", ["--queue gpu", "--priority -20", "no flag, since it is the default"]),
        ("--ntasks=8", ["--gang 8, which runs the script in each task, with no srun"]),
        ("--dependency=afterok:3:4,afterany:5", ["--after 3 --after 4 --after-any 5"]),
        ("-d aftercorr:3", ["after_each, in a job file"]),
        ("-d singleton", ["--after ID for afterok, or --after-any ID for afterany"]),
        ("--nodes=2-4", ["--nodes N, with one number"]),
        ("--gres=gpu --gres=gpu:2", ["--gpus 1", "--gpus 2"]),
        ("--gres=gpu:A100:2,licence:3", ["--gpus 2 --gpu-type a100 --resource licence=3"]),
        ("-G 4 --gpus-per-node=2080ti:1", ["--gpus 4", "--gpus 1 --gpu-type 2080ti"]),
        ("--gres=tmp:10G", ["--gpus N, or --resource NAME=AMOUNT"]),
        ("--mail-type=END", ["no matching flag"]),
        ("--time=UNLIMITED", ["--time TIME"]),
    ],
)
def test_directive_is_translated(line, flags):
    assert advice(f"#!/bin/bash\r\n#SBATCH {line}\r\necho hello\r\n") == flags


@given(st.integers(0, 30), st.integers(0, 23), st.integers(1, 59), st.integers(0, 59))
def test_suggested_time_means_what_slurm_meant(days, hours, minutes, seconds):
    meanings = {
        f"{minutes}": minutes * 60,
        f"{minutes}:{seconds:02}": minutes * 60 + seconds,
        f"{hours}:{minutes:02}:{seconds:02}": hours * 3600 + minutes * 60 + seconds,
        f"{days + 1}-{hours}": (days + 1) * 86_400 + hours * 3600,
        f"{days}-{hours}:{minutes:02}": days * 86_400 + hours * 3600 + minutes * 60,
    }

    flags = advice("".join(f"#SBATCH --time={text}\n" for text in meanings))

    assert [parse_duration(flag.removeprefix("--time "), "time") for flag in flags] == list(meanings.values())


@given(st.integers(1, 100_000), st.sampled_from([("", 20), ("K", 10), ("M", 20), ("gb", 30), ("T", 40)]))
def test_suggested_memory_means_what_slurm_meant(count, unit):
    (flag,) = advice(f"#SBATCH --mem={count}{unit[0]}")

    assert parse_size(flag.removeprefix("--memory "), "memory") == count << unit[1]


@given(st.binary(max_size=40) | st.text("-=t'\"\\ #1:", max_size=20).map(str.encode))
def test_malformed_directive_does_not_hide_the_others(junk):
    assert advice(b"#SBATCH " + junk + b"\n#SBATCH -c 2\n")[-1] == "--cpus 2"


def test_only_a_script_that_is_run_and_has_directives_gets_a_warning():
    assert advice("#SBATCH -c 2", ["/bin/bash", "-e", "job.sh"]) == ["--cpus 2"]
    assert advice("#SBATCH -c 2", ["cat", "job.sh"]) is None
    assert advice("##SBATCH -c 2\n# SBATCH -c 2") is None


def test_slurm_variable_gets_its_counterpart_unless_the_script_has_that_too(tmp_path):
    (tmp_path / "job.sh").write_text('echo "$SLURM_ARRAY_TASK_ID"')
    assert sbatch_warning(["./job.sh"], tmp_path).endswith("is not set; use SLOTYARD_TASK_INDEX")
    assert advice('echo "${SLURM_ARRAY_TASK_ID:-$SLOTYARD_TASK_INDEX}"') is None
