"""Joining a Ray cluster, and finding its nodes by name. These calls block."""

from __future__ import annotations

import logging
import socket
from collections.abc import Collection
from typing import NamedTuple

import psutil
import ray

from ...core.errors import EngineError, SettingError

_PORT = 6379
_CONNECT_SECONDS = 5
_START_HINT = "Run `ray start --head` here, or `ray start --address` if the head is elsewhere."


class Member(NamedTuple):
    """One run of Ray on a node. A node that starts again has a new id."""

    id: str
    ip: str
    host: str
    name: str  # `ray start --node-name`, or else its address

    def answers_to(self, name: str) -> bool:
        return name in (self.ip, self.host, self.host.partition(".")[0], self.name)


def join(address: str) -> None:
    """Join the cluster at `address`. A process joins only one, and stays in it until it ends."""
    if ray.is_initialized():
        return
    if (address := address.strip()).lower() != "auto":
        address = _check_address(address)
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise SettingError(f"--ray needs Ray to run on this machine too. {_START_HINT}")
    try:
        # Off the main thread, Ray leaves our signal handlers alone.
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError as error:
        raise SettingError(
            f"The cluster at --ray {address} wants its token. Copy ~/.ray/auth_token from its "
            "head, or set RAY_AUTH_TOKEN."
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise SettingError(
            f"--ray {address} cannot be joined: {cause}. "
            "See that all machines have the same versions of Python and Ray."
        ) from error


def members() -> list[Member]:
    keys = "NodeID", "NodeManagerAddress", "NodeManagerHostname", "NodeName"
    try:
        alive = [
            Member(*(node[key].lower() for key in keys)) for node in ray.nodes() if node["Alive"]
        ]
    except (ray.exceptions.RayError, OSError):
        alive = []
    if ray.get_runtime_context().get_node_id() not in (member.id for member in alive):
        raise EngineError(
            "Ray has ended on the server's machine. Start it, then restart the server."
        )
    return alive


def find(names: Collection[str]) -> dict[str, list[Member]]:
    """Find each name's members. Ray is slow to notice a death, so a restarted node may have two."""
    known = members()
    found = {name: [member for member in known if member.answers_to(name)] for name in names}
    named: dict[str, str] = {}
    for name, own in found.items():
        if not own:
            raise SettingError(
                f"--device names the node {name}, but the cluster has only {describe(known)}. "
                "Run `ray start --address` there."
            )
        if len({member.ip for member in own}) > 1:
            raise SettingError(f"The name {name} fits {describe(own)}. Use the node's address.")
        if (other := named.setdefault(own[0].id, name)) != name:
            raise SettingError(f"--device names one node as {other} and as {name}. Use one name.")
    return found


def describe(listed: Collection[Member]) -> str:
    return ", ".join(sorted({f"{member.host} ({member.ip})" for member in listed}))


def _check_address(address: str) -> str:
    """Check that the address answers, and add its port. Ray would retry a wrong one for minutes."""
    example = f"Give the address that `ray start --head` printed, such as 192.168.1.5:{_PORT}"
    host, colon, port = address.rpartition(":")
    host, port = (host, port) if colon else (address, str(_PORT))
    if "/" in address or not (host and port.isdecimal() and int(port) < 1 << 16):
        raise SettingError(f"--ray takes HOST:PORT or auto, not {address!r:.60}. {example}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingError(f"Nothing answers at --ray {address} ({cause}). {example}.") from None
    return f"{host}:{port}"
