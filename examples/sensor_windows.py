"""Totals each sensor's readings by the minute, and sets aside the lines that are malformed or late."""

import json
import tempfile
from pathlib import Path

from slotyard import Flow

with tempfile.TemporaryDirectory() as directory:
    home = Path(directory)
    rows = [{"sensor": f"s{second % 2}", "time": second, "watts": 5} for second in range(180)]
    lines = [*map(json.dumps, rows), "{cut short"]
    (home / "readings.jsonl").write_text("\n".join(lines) + "\n")

    flow = Flow("sensor-windows", mode="streaming", parallelism=2, checkpoint_dir=home / "checkpoints")
    # With watch=True and a directory, it would go on to read each file that appears there.
    readings = flow.read_jsonl(home / "readings.jsonl", event_time=lambda row: row["time"], max_delay="5s")
    minutes = readings.key_by(lambda row: row["sensor"]).window("1m")
    totals = minutes.sum(lambda row: row["watts"], name="totals")
    totals.late_records().write_jsonl(home / "late", name="late")
    readings.bad_records().write_jsonl(home / "bad", name="bad")

    for sensor, start, end, watts in sorted(totals.collect()):
        print(f"{sensor} from {start:.0f} s to {end:.0f} s: {watts} W")
    for part in (home / "bad").glob("part-*"):
        for bad in map(json.loads, part.read_text().splitlines()):
            print(f"set aside {bad['record']!r} at {Path(bad['position']).name}")
