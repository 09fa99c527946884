"""The verb that runs a shim in the foreground."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from slotyard.errors import ClusterUnavailable
from slotyard.wire.access import Access, find_access, home
from slotyard_cli.daemons import DaemonAccess, DaemonAddress, DaemonDebug, daemon_flag, import_structlog_alone


def shim(
    state_dir: Annotated[
        Path | None, daemon_flag("--state-dir", "DIR", "For its lock file. [default: $SLOTYARD_HOME/shim]")
    ] = None,
    cluster_id: Annotated[
        str | None, daemon_flag("--cluster-id", "ID", "Serve only this cluster. [default: the JobManager's]")
    ] = None,
    access: DaemonAccess = None,
    address: DaemonAddress = None,
    check: Annotated[
        bool, typer.Option("--check", help="Start nothing, and exit with 0 if a shim is connected.")
    ] = False,
    debug: DaemonDebug = False,
) -> None:
    """Run the shim, which schedules and runs the Pods and Deployments that `apply` is given.

    Example: slotyard shim --access access.json
    """
    if check:
        _check(find_access(access, address))
        return
    import_structlog_alone()
    from shim.main import Settings, serve
    from slotyard.daemon import run_daemon

    directory = (state_dir or home() / "shim").expanduser().absolute()
    run_daemon(partial(serve, Settings(directory, cluster_id, access, address)), debug)


def _check(access: Access) -> None:
    from slotyard.wire.session import Session
    from slotyard.wire.v1 import shim_pb2

    with closing(Session(access, 0)) as session:
        status = session.call(session.manifests.GetShim, shim_pb2.GetShimRequest())
    if not status.connected:
        raise ClusterUnavailable(f"no shim is connected to the JobManager at {access.address}")
    print("healthy")
