"""A server's URL and key."""

import os
from urllib.parse import urlsplit

from torchrl_actprm._errors import ActPRMError


def api_key() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip() or "none"  # A local server needs none.


def without_key(text: str) -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    return text.replace(key, "[the key]") if key else text


def is_url(name: str | None) -> bool:
    return name is not None and name.lower().startswith(("http://", "https://"))


def check_url(url: str) -> None:
    """Refuse a URL that may hold a secret, since runs record it. The message does not repeat it."""
    try:
        parts = urlsplit(url)
        whole = is_url(url) and bool(parts.hostname) and parts.port != 0
    except ValueError:
        whole = False
    if not whole:
        raise ActPRMError("a server's URL must be like http://localhost:8080/v1")
    if parts.username is not None or parts.query or parts.fragment:
        raise ActPRMError(
            "a server's URL is stored, so it may hold no password and no query; "
            "put the key in OPENAI_API_KEY"
        )
