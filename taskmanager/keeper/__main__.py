"""The small, warm parent from which keepers are forked. It ends when its TaskManager does."""

import os
import signal
import socket
import sys
import traceback

from slotyard import processes
from taskmanager.keeper.keeper import keep


def main(requests: socket.socket, lock: int) -> None:
    # Keepers inherit the lock, and hold it until their tasks are gone. Tasks must not.
    os.set_inheritable(lock, False)
    requests.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
        if not message:
            return
        try:
            if len(descriptors) == 3 and os.fork() == 0:
                requests.close()
                _become_keeper(*descriptors)
        except OSError:
            traceback.print_exc()  # The slot sees its sockets close, and reports it.
        for descriptor in descriptors:
            os.close(descriptor)


def _become_keeper(control: int, data: int, tickets: int) -> None:
    try:
        for descriptor in (control, data, tickets):
            os.set_inheritable(descriptor, False)
        os.setsid()
        processes.set_name(b"slotyard-keeper")
        processes.become_subreaper()
        keep(socket.socket(fileno=control), socket.socket(fileno=data), tickets)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
