"""What a signed URL names. To show or store one, use `redacted_url`, which hides more."""

import re
from urllib.parse import unquote

URL = re.compile(r"(\w+://)(?:([^/?#]*)@)?([^?#]*)(?:\?([^#]*))?(#.*)?", re.DOTALL)
WEB_SCHEMES = ("http://", "https://")
SECRET = re.compile(
    r"sig|jwt|auth|authorization|hmac|(.*[-_])?(api|access|rl)[-_]?key"
    r"|.*(signature|token|credential|secret|password)",
    re.IGNORECASE,
)
# What S3, Google, CloudFront and Azure send beside a signature. It changes with each new one.
SIGNED_TERMS = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|policy|key-pair-id"
    r"|s(v|s|rt|p|e|t|pr|r|i|ip|dd|es|k[a-z]+|[a-z]*oid|cid)",
    re.IGNORECASE,
)


def without_secrets(name: str) -> str:
    """The same for every signature of one URL. Any other name comes back as it is."""
    match = URL.fullmatch(name)
    if match is None:
        return name
    scheme, login, place, query, fragment = match.groups()
    if scheme.lower() not in WEB_SCHEMES:
        # In abfs://container@account the part before the @ is no secret.
        return name.replace(f"{login}@", "", 1) if login and ":" in login else name
    if query is None:
        return f"{scheme}{place}{fragment or ''}"
    terms = query.split("&")
    if any(SECRET.fullmatch(_key(term)) for term in terms):
        terms = [term for term in terms if not _signs(_key(term))]
    rest = f"?{'&'.join(terms)}" if terms else ""
    return f"{scheme}{place}{rest}{fragment or ''}"


def _key(term: str) -> str:
    return unquote(term.partition("=")[0])


def _signs(key: str) -> bool:
    return bool(SECRET.fullmatch(key) or SIGNED_TERMS.fullmatch(key))
