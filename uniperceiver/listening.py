"""What the app and the API server share: taking a port, and keeping other sites' pages out."""

import ipaddress
import socket
from collections.abc import Mapping

from uniperceiver.errors import InputError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """Take the port, so that a busy one is reported before a model is loaded."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}:{port} ({reason}). Choose another --port or --host.") from error


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def why_foreign(headers: Mapping[str, str], *, local: bool) -> str | None:
    """Why a request may come from another site's page. With `local`, it must name this machine by a loopback name."""
    host = headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    # Otherwise a web site could point its own name at this machine, and read the results.
    if local and not is_loopback(name):
        return "Address this server as localhost or 127.0.0.1."
    if "origin" in headers and headers["origin"].partition("://")[2] != host:
        return "Other sites may not use this server."
    return None
