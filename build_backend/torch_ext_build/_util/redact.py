"""Keeps the credentials in URLs out of messages, logs and stored files."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

# A user alone may be a token. A password may hold an @ that nobody has quoted.
_USER = re.compile(r"(?<=://)(?!git@)[^/\s]+@")
_QUERY = re.compile(r"(://[^\s?#]+)\?[^\s#'\")]+")


def redact(text: str) -> str:
    """Hide the user, password and query of each URL in a text."""
    return _QUERY.sub(r"\1?****", _USER.sub("****@", text)) if "://" in text else text


def without_credentials(url: str) -> str:
    """Return a URL that may be stored. An ssh user stays: it is no secret, and is needed."""
    parts = urlsplit(url)
    if parts.scheme.endswith("ssh") and parts.password is None:
        return url
    return _QUERY.sub(r"\1", _USER.sub("", url))
