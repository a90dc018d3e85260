"""Reads and checks the address at which the ranks meet."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Mapping
from urllib.parse import urlparse

from .environment import read_number, sign_of_several_nodes
from .place import Place
from .problems import Problem, Refusal

_USUAL_HOST = re.compile(r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,}(%[\w.-]+)?")


def address_problems(place: Place, url: str, environ: Mapping[str, str]) -> Iterator[Problem]:
    """Yields what is wrong with the address of an env:// or tcp:// method."""
    try:
        host, port, setting = read_address(environ, url)
    except Refusal as error:
        yield Problem("failure", error.cause, error.remedy)
        return
    remedy = _how_to_address(environ)
    # A well-formed name may resolve later, as a pod's does. An odd one may be in /etc/hosts.
    if not _USUAL_HOST.fullmatch(host) and not _resolves(host):
        yield Problem("failure", f"{setting} is not one host name or address", remedy)
    if place.size > 1 and port == 0:
        cause = f"port 0 stands for any free port, so {place.size} ranks cannot meet at it"
        yield Problem("failure", cause, remedy)
    if place.size > 1 and _is_localhost(host) and (sign := sign_of_several_nodes(environ)):
        cause = f"{setting} points each node at itself, but the job has several nodes ({sign})"
        # Rank 0 listens on every interface, whatever it calls itself.
        yield Problem("hint" if place.ranks and place.rank == 0 else "warning", cause, remedy)


def read_address(environ: Mapping[str, str], url: str) -> tuple[str, int, str]:
    """Returns the host, the port and the setting that names the host. Raises where torch would."""
    if (parts := urlparse(url)).scheme == "tcp":
        with contextlib.suppress(ValueError):
            if parts.hostname is not None and parts.port is not None:
                return parts.hostname, parts.port, f"init_method={url!r}"
        cause = f"init_method={url!r} lacks a host or a valid port"
        raise Refusal(cause, "Write it as tcp://node0:29500")
    if unset := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not environ.get(name)]:
        cause = f"{' and '.join(unset)} must be set for the ranks to find each other"
        raise Refusal(cause, _how_to_address(environ))
    host, port = environ["MASTER_ADDR"], read_number(environ, "MASTER_PORT")
    if port is None:
        cause = f"MASTER_PORT={environ['MASTER_PORT']!r} is not a whole number"
        raise Refusal(cause, "Correct it where it is exported")
    if not 0 <= port.value < 65536:
        raise Refusal(f"{port} is not a port", "Choose a free one up to 65535")
    shown = host if _USUAL_HOST.fullmatch(host) else repr(host)
    return host, port.value, f"MASTER_ADDR={shown}"


def _resolves(host: str) -> bool:
    try:
        return bool(socket.getaddrinfo(os.fsencode(host), None))  # As bytes, like torch.
    except OSError:
        return False


def _is_localhost(host: str) -> bool:
    # Names are not resolved: many a node maps its own name to 127.0.1.1, and others reach it.
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().partition(".")[0] in ("localhost", "ip6-localhost")
    return address.is_loopback or address.is_unspecified


def _how_to_address(environ: Mapping[str, str]) -> str:
    advice = "Give every rank the name of rank 0's node and one free port"
    if "SLURM_PROCID" in environ:
        first_node = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
        return f"{advice}: export MASTER_ADDR={first_node} MASTER_PORT=29500"
    return f"{advice}, as in MASTER_ADDR=node0 MASTER_PORT=29500"
