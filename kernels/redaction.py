"""Showing or storing where a perf db or a service is, without the secrets that its URL may hold."""

from __future__ import annotations

import os
import re

_SECRET_PARAMETER = re.compile(
    r"(?<=[?&;\s])(?!(?:sslkey|passfile|require_auth)=)"  # PostgreSQL's, which hold no secret
    r"[\w.%-]*(?:pass|pwd|token|secret|key|auth|sig|credential|%)[\w.%-]*\s*=[^&]*&?",
    re.IGNORECASE,
)
_CREDENTIALS = re.compile(r"(?P<scheme>\s*[\w+.-]+:/+)?(?P<user>[^:@/]*)(?P<password>:.*)?@", re.DOTALL)


def without_secrets(location: str | os.PathLike[str]) -> str:
    """A URL loses its password and the secrets in its query, even if it is mistyped. A path stays as it is.

    A web URL loses its user too, since that is where many put a token.
    """
    text = os.fspath(location)
    if re.match(r"[A-Za-z]:[\\/](?!/)|[/\\.~]", text) or not re.search(r"[:=]", text):
        return text
    text = _SECRET_PARAMETER.sub("", f" {text}")[1:].rstrip("?& ")
    if not (found := _CREDENTIALS.match(text)):
        return text
    scheme = found["scheme"] or ""
    user = f"{found['user']}@" if scheme.strip().lower().startswith("postgres") else ""
    return f"{scheme}{user}{text[found.end() :]}"
