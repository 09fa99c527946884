"""A daemon's log has a traceback for a fault, and none for work that it gave up on purpose."""

import subprocess
import sys

from slotyard.wire.serving import own_certificate

PRELUDE = """
import asyncio, contextlib, itertools, socket, ssl, sys
import grpc
from slotyard.daemon import run_daemon
"""

# The server's side is played from the same loop, so that its answer arrives in the turn of the cancellation.
CANCELLED_DIALS = """
async def main(stop):
    served, dialled = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl._create_unverified_context()
    served.load_cert_chain(sys.argv[1])
    for turns, answers in itertools.product(range(8), (False, True)):
        own, theirs = socket.socketpair()
        theirs.setblocking(False)
        theirs = served.wrap_socket(theirs, server_side=True, do_handshake_on_connect=False)
        dial = asyncio.create_task(asyncio.open_connection(sock=own, ssl=dialled, server_hostname="x"))
        for _ in range(turns):
            await asyncio.sleep(0)
        if answers:
            with contextlib.suppress(ssl.SSLWantReadError):
                theirs.do_handshake()
        dial.cancel()
        await asyncio.gather(dial, return_exceptions=True)
"""

CALL_THAT_WINDS_UP = """
async def main(stop):
    async def handle(request, context):
        stop.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            print("wound up", file=sys.stderr)

    handlers = grpc.method_handlers_generic_handler("S", {"M": grpc.unary_unary_rpc_method_handler(handle)})
    server = grpc.aio.server(handlers=[handlers])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/S/M")(b"")
        await stop.wait()
        await server.stop(grace=None)
        await call.code()
"""

FAULT = """
def fail():
    raise ConnectionResetError

async def main(stop):
    asyncio.get_running_loop().call_soon(fail)
    await asyncio.sleep(0)
"""


def log_of(program, *arguments):
    command = [sys.executable, "-c", f"{PRELUDE}{program}\nrun_daemon(main, debug=True)", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stderr


def test_a_dial_cancelled_as_tls_is_agreed_is_no_fault(tmp_path):
    own_certificate(tmp_path / "tls.pem", "localhost")
    log = log_of(CANCELLED_DIALS, tmp_path / "tls.pem")
    assert "Traceback" not in log


def test_calls_wind_up_before_the_loop_closes():
    log = log_of(CALL_THAT_WINDS_UP)
    assert "wound up" in log and "Traceback" not in log


def test_a_fault_in_a_callback_is_logged():
    assert "ConnectionResetError" in log_of(FAULT)
