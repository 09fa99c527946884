"""Files pass through real flows on two nodes."""

import pytest

from slotyard import Flow, JobFailed
from tests.files import entries, saved

pytestmark = pytest.mark.slow


def test_rows_survive_every_format(shared, tmp_path):
    rows = [{"n": n, "note": f'line {n}\nsays "a;b"'} for n in range(3000)]
    body = "".join(f'{n};"line {n}\nsays ""a;b"""\r\n' for n in range(3000))
    path = saved(tmp_path / "in.csv", "\ufeffn;note\r\n" + body)
    with shared.client() as client:
        flow = Flow("write", parallelism=4)
        stream = flow.read_csv(path, converters={"n": int})
        stream.write_csv(tmp_path / "csv", compression="gzip")
        stream.write_jsonl(tmp_path / "jsonl")
        stream.write_parquet(tmp_path / "parquet")
        flow.run(client)
        assert [len(entries(tmp_path / name)) for name in ("csv", "jsonl", "parquet")] == [4, 4, 4]

        flow = Flow("read", parallelism=3)
        streams = [flow.read_jsonl(tmp_path / "jsonl"), flow.read_parquet(tmp_path / "parquet")]
        found = flow.read_csv(tmp_path / "csv", converters={"n": int}).union(*streams).collect(client)
    assert sorted(found, key=lambda row: row["n"]) == [row for row in rows for _ in range(3)]


def test_a_bad_line_is_named_and_earlier_output_stays(shared, tmp_path):
    path = saved(tmp_path / "in.jsonl", "1\n" * 999 + "{\n")
    saved(tmp_path / "out" / "part-0", "old\n")
    flow = Flow("bad", parallelism=2)
    flow.read_jsonl(path).write_text(tmp_path / "out", overwrite=True)
    with shared.client() as client, pytest.raises(JobFailed, match=r"in\.jsonl:1000: not JSON") as raised:
        flow.run(client)
    assert "Traceback" not in str(raised.value)
    assert entries(tmp_path / "out") == ["part-0"]


def test_two_sinks_on_one_directory_are_refused(shared, tmp_path):
    flow = Flow("twice")
    lines = flow.read_text(saved(tmp_path / "in.txt", "a\n"))
    lines.write_text(tmp_path / "out")
    lines.write_jsonl(tmp_path / "out")
    with shared.client() as client, pytest.raises(JobFailed, match="two sinks of this flow"):
        flow.run(client)
    assert not (tmp_path / "out").exists()
