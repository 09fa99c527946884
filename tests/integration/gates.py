"""Tasks that note when they start, and run until the test lets each one end."""

from slotyard import Command
from tests.support import lines_of, until

_SCRIPT = """echo "$SLOTYARD_TASK_INDEX $$ $SLOTYARD_NODE" >> "$0/starts"
until [ -e "$0/end.$SLOTYARD_TASK_INDEX" ] || [ -e "$0/end.all" ]; do sleep 0.05; done
echo "task $SLOTYARD_TASK_INDEX ends"
[ ! -e "$0/fail.$SLOTYARD_TASK_INDEX" ] || { echo "it went wrong" >&2; exit 3; }
"""


class Gates:
    def __init__(self, directory):
        self.directory = directory

    def command(self, tasks, **options):
        return Command(["sh", "-c", _SCRIPT, self.directory], array=range(tasks), **options)

    def gang(self, **options):
        return Command(["sh", "-c", _SCRIPT, self.directory], **options)

    def beside(self, name):
        """Gates for another job."""
        (self.directory / name).mkdir()
        return Gates(self.directory / name)

    def function(self):
        directory = self.directory

        def call(index):
            import os
            import time

            with open(directory / "starts", "a") as starts:
                starts.write(f"{index} {os.getpid()} {os.environ['SLOTYARD_NODE']}\n")
            while not (directory / f"end.{index}").exists() and not (directory / "end.all").exists():
                time.sleep(0.02)
            (directory / f"ended.{index}").touch()
            return index * index

        return call

    def starts(self):
        """(index, pid, node) of each start so far."""
        return [
            (int(index), int(pid), node)
            for index, pid, node in map(str.split, lines_of(self.directory / "starts"))
        ]

    def started(self, count):
        until(lambda: len(self.starts()) >= count, what=f"{count} tasks to start")
        return self.starts()

    def indexes(self):
        return sorted(index for index, _, _ in self.starts())

    def end(self, index="all", fail=False):
        if fail:
            (self.directory / f"fail.{index}").touch()
        (self.directory / f"end.{index}").touch()
