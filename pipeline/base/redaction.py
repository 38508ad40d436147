"""Keeps the secrets that a URL can carry out of whatever is shown or stored."""

import re
from typing import Any

HIDDEN = "..."
# No list of names could know every service's token, so a web address loses its whole query.
WEB_QUERY = re.compile(r"""(?i)(https?://?[^\s?"]*\?)[^\s"]*[^\s'".,:;)]""")
# In other URLs a lone ? is a wildcard, and an @ may name a revision or a container.
OTHER_QUERY = re.compile(r"""(\w://?[^\s?'"]*\?)[\w.%-]+=[^\s'"]*[^\s'".,:;)]""")
# Where the URL is known to end with the text, a space or a quote does not end it.
WHOLE_QUERY = re.compile(r"(?is)(https?://?[^?]*\?|\w://?[^?]*\?(?=[\w.%-]+=)).+")
WEB_USER = re.compile(r"(?i)(https?://)[^\s/?]+(?=@)")
PASSWORD = re.compile(r"(\w://)[^\s/?:@]*:(?!\d+/)[^\s?]+(?=@)")
URL_KEYS = ("data", "fewshot.data")


def redacted(text: str) -> str:
    """The text, with no user, password or query left in any URL that it has."""
    for secret in (WEB_USER, PASSWORD, WEB_QUERY, OTHER_QUERY):
        text = secret.sub(rf"\1{HIDDEN}", text)
    return text


def redacted_url(url: str) -> str:
    """For one name as the user gave it. A path comes back as it is."""
    return redacted(WHOLE_QUERY.sub(rf"\1{HIDDEN}", url))


def was_redacted(url: str) -> bool:
    return f"?{HIDDEN}" in url or f"://{HIDDEN}@" in url


def redacted_keys(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A job's keys, flat or in sections. A URL in a prompt is part of the job, and stays."""
    shown = dict(keys)
    for name, value in keys.items():
        if isinstance(value, dict):
            shown[name] = redacted_keys(value, f"{prefix}{name}.")
        elif isinstance(value, str) and prefix + name in URL_KEYS:
            shown[name] = redacted_url(value)
    return shown
