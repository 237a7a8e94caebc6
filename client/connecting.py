"""HTTP connections to a service, for the client and the commands. No secret gets into their errors or logs."""

from __future__ import annotations

import httpx

from hipfind.client.errors import ServiceError
from hipfind.kernels.redaction import without_secrets


def open_connections(url: str, token: str | None, timeout: httpx.Timeout) -> httpx.Client:
    """A user and password in the URL, as a proxy may want them, are sent as a header, since httpx logs URLs."""
    url, token = url if "://" in url else f"http://{url}", (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ServiceError("the token cannot be used: it holds a line break or a character that is not ASCII")
    try:
        given, shown = httpx.URL(url), httpx.URL(without_secrets(url))
        if (given.host, given.port) != (shown.host, shown.port):
            raise httpx.InvalidURL("a part of the password would be taken for the host")
    except (httpx.InvalidURL, UnicodeError):
        raise ServiceError(
            f"the service's URL cannot be used ({without_secrets(url)}): write http://HOST:PORT,"
            " with any password in it percent-encoded"
        ) from None
    return httpx.Client(
        base_url=shown,
        auth=(given.username, given.password) if given.userinfo else None,
        headers={"Authorization": f"Bearer {token}"} if token else None,
        timeout=timeout,
    )
