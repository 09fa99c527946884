"""Access files: where a cluster is, and the token that opens it."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final

from slotyard.errors import ClusterUnavailable, InvalidRequest
from slotyard.files import write_private

FORMAT_VERSION: Final = 1
_ADDRESS: Final = re.compile(r"(\[[0-9A-Fa-f:.]+(?:%[\w.-]+)?\]|[\w.-]+):([0-9]{1,5})", re.ASCII)


class NoAccessFile(ClusterUnavailable):
    """Nothing names a cluster."""


@dataclass(frozen=True, slots=True)
class Access:
    address: str
    token: str = field(repr=False)
    ca: str = field(default="", repr=False)
    """The JobManager's certificate, as PEM. Empty when it listens only on loopback."""

    def save(self, path: Path) -> None:
        fields = {"version": FORMAT_VERSION, "address": self.address, "token": self.token}
        write_private(path, json.dumps(fields | ({"ca": self.ca} if self.ca else {}), indent=2) + "\n")


def home() -> Path:
    return Path(os.environ.get("SLOTYARD_HOME") or "~/.slotyard").expanduser().absolute()


def find_access(path: str | os.PathLike[str] | None = None, address: str | None = None) -> Access:
    """Reads the file given, else $SLOTYARD_ACCESS, else the one in $SLOTYARD_HOME."""
    named = path or os.environ.get("SLOTYARD_ACCESS")
    address = address or os.environ.get("SLOTYARD_ADDRESS")
    file = Path(named).expanduser() if named else home() / "access.json"
    if path and not file.exists() and _ADDRESS.fullmatch(os.fspath(path).removeprefix("tcp://")):
        raise InvalidRequest(f"{path} is an address, not an access file\ngive it as --address, or address=")
    if not file.exists():
        # Whoever names a file or an address means a real cluster, and must not get a temporary one.
        error = ClusterUnavailable if named or address else NoAccessFile
        raise error(
            f"no cluster: {file} does not exist\n"
            "start one with `slotyard up`, or name its access file with --access"
        )
    access = read_access(file)
    if address:
        split_address(address, "--address")
        return replace(access, address=address)
    return access


def read_access(file: Path) -> Access:
    try:
        fields = json.loads(file.read_bytes())
    except OSError as error:
        raise ClusterUnavailable(f"cannot read the access file {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{file} is not an access file, which is JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest(f"{file} is not an access file, which is a JSON object")
    if fields.get("version", FORMAT_VERSION) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise InvalidRequest(f"{file} has format version {fields['version']!r}; upgrade Slotyard to read it")
    for name in ("address", "token"):
        if not isinstance(fields.get(name), str) or not re.fullmatch(r"[!-~]+", fields[name].strip()):
            raise InvalidRequest(f'{file} is not an access file: "{name}" is missing or malformed')
    ca = fields.get("ca") or ""
    if not isinstance(ca, str) or (ca and "BEGIN CERTIFICATE" not in ca):
        raise InvalidRequest(f'{file}: "ca" is not a PEM certificate')
    split_address(fields["address"].strip(), str(file))
    return Access(fields["address"].strip(), fields["token"].strip(), ca)


def split_address(address: str, source: str = "address") -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if match is None or not 0 < int(match[2]) < 65536:
        raise InvalidRequest(f"{source}: {address!r} is not like HOST:PORT or [IPV6]:PORT")
    return match[1].strip("[]"), int(match[2])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
