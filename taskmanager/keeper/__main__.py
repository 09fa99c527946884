"""The small, warm parent from which keepers are forked. It ends when its TaskManager does."""

import os
import signal
import socket
import sys
import traceback

from slotyard import processes
from slotyard.runner.channel import Descriptors
from taskmanager.keeper.keeper import keep


def main(requests: socket.socket, lock: int) -> None:
    # Keepers inherit the lock, and hold it until their tasks are gone. Tasks must not.
    os.set_inheritable(lock, False)
    requests.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1, 4)
        if not message:
            return
        try:
            if len(descriptors) == 4 and os.fork() == 0:
                requests.close()
                _become_keeper(descriptors[0], Descriptors(*descriptors[1:]))
        except OSError:
            traceback.print_exc()  # The slot sees its sockets close, and reports it.
        for descriptor in descriptors:
            os.close(descriptor)


def _become_keeper(control: int, descriptors: Descriptors) -> None:
    try:
        for descriptor in (control, *descriptors):
            os.set_inheritable(descriptor, False)
        os.setsid()
        processes.set_name(b"slotyard-keeper")
        processes.become_subreaper()
        keep(socket.socket(fileno=control), descriptors)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
