"""What the pages and the API server share: taking a port, and refusing other sites and long requests."""

import ipaddress
import socket
from collections.abc import Mapping

from uniperceiver.errors import InputError

MEGABYTE = 1 << 20


class Refusal(InputError):
    """With an HTTP status, and the fields of OpenAI's error object. Any other InputError is a plain 400."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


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


def check_request(headers: Mapping[str, str], most_bytes: int, too_long: str, *, local: bool) -> None:
    """Refuse what may come from another site's page, and a long body before it is read. `too_long` is the message.

    With `local`, a request must name this machine by a loopback name.
    """
    host = headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    # Otherwise a web site could point its own name at this machine, and read the results.
    if local and not is_loopback(name):
        raise Refusal(403, "Address this server as localhost or 127.0.0.1.")
    if "origin" in headers and headers["origin"].partition("://")[2] != host:
        raise Refusal(403, "Other sites may not use this server.")
    if "transfer-encoding" in headers:
        raise Refusal(411, "The request must state its length.")
    if int(headers.get("content-length", 0)) > most_bytes:
        raise Refusal(413, too_long)
