"""Who can reach a server on this machine: programs can, and web pages cannot. Needs no JAX."""

import ipaddress
import socket
from collections.abc import Mapping

from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    return listener


def only_by_our_name(app: ASGIApp, host: str) -> ASGIApp:
    """A web page could otherwise reach us, through a name of its own that points here."""
    is_loopback = ipaddress.ip_address(host).is_loopback
    return TrustedHostMiddleware(app, allowed_hosts=[host, "localhost"]) if is_loopback else app


def why_refused(headers: Mapping[str, str]) -> tuple[int, str] | None:
    """Any web page can make its visitor's browser call this machine, though not with JSON."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        return (
            403,
            "requests from web pages are not served, and this has an Origin or a Sec-Fetch-Site",
        )
    kind = headers.get("content-type", "application/json").partition(";")[0]
    if kind.strip().lower() != "application/json":
        return 415, "the Content-Type header must be application/json"
    return None
