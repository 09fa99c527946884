"""Counts the words of a directory's files with PyFlink's DataStream API, as its tutorial does."""

import sys
import time

from pyflink.common import Types, WatermarkStrategy
from pyflink.datastream import RuntimeExecutionMode, StreamExecutionEnvironment
from pyflink.datastream.connectors.file_system import FileSource, StreamFormat

from benchmarks.peers import tally


def main(output: str, directory: str, slots: str) -> None:
    environment = StreamExecutionEnvironment.get_execution_environment()
    environment.set_runtime_mode(RuntimeExecutionMode.BATCH)
    environment.set_parallelism(int(slots))
    environment.set_python_executable(sys.executable)
    source = FileSource.for_record_stream_format(StreamFormat.text_line_format(), directory).build()
    counts = (
        environment.from_source(source, WatermarkStrategy.no_watermarks(), "read")
        .flat_map(
            lambda line: [(word, 1) for word in line.split()],
            output_type=Types.TUPLE([Types.STRING(), Types.INT()]),
        )
        .key_by(lambda pair: pair[0], key_type=Types.STRING())
        .reduce(lambda left, right: (left[0], left[1] + right[1]))
    )
    # This returns once the JVM's local cluster is up and has accepted the job.
    with counts.execute_and_collect() as results:
        tally.save(output, time.monotonic(), list(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
