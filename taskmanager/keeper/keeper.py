"""A keeper's life, from its launch message to its goodbye."""

import os
import socket
from contextlib import suppress

import msgspec

from slotyard.runner.channel import Descriptors, Inbox, TaskSource, frame
from taskmanager.keeper.commands import Commands
from taskmanager.keeper.messages import Goodbye, Hello, Launch, Stop
from taskmanager.keeper.python import keep_runner
from taskmanager.keeper.supervisor import Supervisor
from taskmanager.keeper.surroundings import Surroundings

_ORDERS: "msgspec.msgpack.Decoder[Launch | Stop]" = msgspec.msgpack.Decoder(Launch | Stop)


def keep(control: socket.socket, descriptors: list[int]) -> None:
    """After the three `Descriptors`, a dataflow's slot has its socket to the data plane."""
    # A closed socket means that the TaskManager has gone, and nobody is left to tell.
    with suppress(EOFError, ConnectionError):
        control.sendall(frame(Hello(os.getpid())))
        orders = Inbox(control, _ORDERS)
        launch = orders.next()
        assert isinstance(launch, Launch)
        if launch.umask is not None:
            os.umask(launch.umask)
        surroundings, supervisor = Surroundings(launch), Supervisor(control, orders, launch)
        try:
            if launch.python:
                goodbye = keep_runner(launch, launch.python, surroundings, supervisor, descriptors)
            else:
                goodbye = _keep_commands(
                    Commands(launch, surroundings, supervisor), Descriptors(*descriptors)
                )
        finally:
            supervisor.doorway.leave()
            surroundings.remove()
        control.sendall(frame(goodbye))


def _keep_commands(commands: Commands, descriptors: Descriptors) -> Goodbye:
    with suppress(EOFError):
        commands.serve(TaskSource(descriptors))
    return Goodbye()
