"""Counts the words of a directory's files with PyFlink's DataStream API, in batch or streaming mode."""

import sys
import time
from pathlib import Path

from pyflink.common import Configuration, Encoder, Types, WatermarkStrategy
from pyflink.datastream import RuntimeExecutionMode, StreamExecutionEnvironment
from pyflink.datastream.connectors.file_system import FileSink, FileSource, StreamFormat

from benchmarks.peers import tally


def local_environment(mode: RuntimeExecutionMode, slots: int) -> StreamExecutionEnvironment:
    # In the default mode each key's state costs gRPC calls, which is far slower with a real vocabulary.
    configuration = Configuration().set_string("python.execution-mode", "thread")
    environment = StreamExecutionEnvironment.get_execution_environment(configuration)
    environment.set_runtime_mode(mode)
    environment.set_parallelism(slots)
    environment.set_python_executable(sys.executable)
    return environment


def main(output: str, directory: str, slots: str, mode: str) -> None:
    environment = local_environment(RuntimeExecutionMode[mode], int(slots))
    source = FileSource.for_record_stream_format(StreamFormat.text_line_format(), directory).build()
    # Collecting is far slower than writing files, since each record takes several calls into the JVM.
    parts = Path(f"{output}.parts")
    (
        environment.from_source(source, WatermarkStrategy.no_watermarks(), "read")
        .flat_map(
            lambda line: [(word, 1) for word in line.split()],
            output_type=Types.TUPLE([Types.STRING(), Types.INT()]),
        )
        .key_by(lambda pair: pair[0], key_type=Types.STRING())
        .reduce(lambda left, right: (left[0], left[1] + right[1]))
        .map(lambda pair: f"{pair[0]} {pair[1]}", output_type=Types.STRING())
        .sink_to(FileSink.for_row_format(str(parts), Encoder.simple_string_encoder()).build())
    )
    # This returns once the JVM's local cluster is up and has accepted the job.
    job = environment.execute_async("words")
    started = time.monotonic()
    job.get_job_execution_result().result()
    ended = time.monotonic()
    lines = (line.split() for part in parts.rglob("part-*") for line in part.read_text().splitlines())
    counts = [(word, int(count)) for word, count in lines]
    if mode == "BATCH":
        tally.save(output, started, counts)
    else:
        latest = tally.Latest()
        latest.add(sorted(counts))
        tally.save(output, started, latest.checked(), ended)


if __name__ == "__main__":
    main(*sys.argv[1:])
