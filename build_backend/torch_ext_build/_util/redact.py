"""Keeps the credentials in URLs out of messages, logs and stored files."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

# A user name with no password may be a token. A password may hold an unescaped @.
_USER = re.compile(r"(?<=://)(?!git@)[^/\s]+@")
_QUERY = re.compile(r"(://[^\s?#]+)\?[^\s#'\")]+")


def redact(text: str) -> str:
    """Replace the user, password and query of each URL in a text with asterisks."""
    return _QUERY.sub(r"\1?****", _USER.sub("****@", text)) if "://" in text else text


def without_credentials(url: str) -> str:
    """Return a URL without its user, password and query, so that it may be stored.

    An ssh user is kept: it is no secret, and it is needed to connect.
    """
    parts = urlsplit(url)
    if parts.scheme.endswith("ssh") and parts.password is None:
        return url
    return _QUERY.sub(r"\1", _USER.sub("", url))
