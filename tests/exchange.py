"""Nodes' data planes, on real ports and a loop of their own, with runners' ends for a test to drive."""

import asyncio
import socket
import threading
from functools import partial

import msgspec
import uvloop

from slotyard.runner.deployment import Input, Output, Producers, Subtask, encode
from slotyard.runner.exchange.link import Link
from slotyard.runner.exchange.subtask import Station, SubtaskExchange
from slotyard.wire.access import Access
from taskmanager.data.plane import DataPlane
from taskmanager.data.runner_link import RunnerLink
from taskmanager.data.service import DataService
from taskmanager.data_port import Addresses, DataPort

ATTEMPT = 1 << 20


def reads(nodes, start=0, stop=None, *, edge=0, pipelined=False):
    """An input whose producers are on these nodes, in order."""
    names = sorted(set(nodes))
    producers = Producers(0, [ATTEMPT] * len(nodes), [names.index(node) for node in nodes], names)
    return Input(edge, pipelined, start, start + 1 if stop is None else stop, msgspec.Raw(encode(producers)))


def writes(subpartitions=1, *, edge=0, pipelined=False, readers=1):
    return Output(edge, pipelined, subpartitions, readers, True)


class Runner:
    def __init__(self, connection, node, partitions, directory):
        self.socket = connection
        self._station = Station(Link(connection), node, partitions)
        self._directory = directory
        self._served = {}

    def host(self, index=0, inputs=(), outputs=()):
        subtask = Subtask(0, index, 1, ATTEMPT, list(inputs), list(outputs), [])
        exchange = SubtaskExchange(subtask, self._station, self._directory)
        self._served = self._served | exchange.served
        with self._station.link.lock:
            self._station.link.offer(self._served)
        return exchange

    def die(self):
        self.socket.shutdown(socket.SHUT_RDWR)


class Nodes:
    def __init__(self, directory, *names):
        self.planes, self.ports, self.locations = {}, {}, {}
        self._directory = directory
        self._sockets, self._transports = [], []
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        for name in names:
            self.call(self._start(name))
        for location in self.locations.values():
            self.tell(location)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def tell(self, location):
        for plane in self.planes.values():
            self._loop.call_soon_threadsafe(plane.peers.learn, location)

    def runner(self, node, job=1):
        plane, (ours, theirs) = self.planes[node], socket.socketpair()
        plane.store.admit(job)
        self._sockets.append(theirs)
        connecting = self._loop.create_unix_connection(partial(RunnerLink, plane.switch, job), sock=ours)
        self._transports.append(self.call(connecting)[0])
        return Runner(theirs, node, plane.store.directory(job), self._directory / node)

    def close(self):
        self.call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for each in self._sockets:
            each.close()

    async def _start(self, name):
        (directory := self._directory / name).mkdir()
        plane = self.planes[name] = DataPlane(name, directory / "partitions", lambda: "token")
        port = self.ports[name] = DataPort(Addresses(), directory, DataService(plane.switch), lambda: "token")
        self.locations[name] = await port.locate(Access("127.0.0.1:1", "token"))
        self.locations[name].resource_id = name

    async def _stop(self):
        for transport in self._transports:
            transport.abort()
        for name, plane in self.planes.items():
            await plane.close()
            await self.ports[name].stop()
