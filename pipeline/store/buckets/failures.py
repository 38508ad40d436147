"""What a failed request means. obstore tells most of that only in its error's text."""

import enum
import re
from typing import NamedTuple

from pipeline.base.redaction import redacted

STATUS = re.compile(r"status code: ((\d{3})[ A-Za-z]*)")
HOST = re.compile(r"Error performing [A-Z]+ \w+://(?:[^/\s]*@)?([^/?\s]+)")
PREAMBLE = re.compile(r"^Generic \w+ error: |^.*credential provider: ")
LOGIN = re.compile(r"performing token request|get-access-token")
REDIRECT = "redirect without LOCATION"
BUSY_CODES = ("RequestTimeout", "IncompleteBody", "OperationAborted")
EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired", "InvalidToken", "AuthenticationFailed")
# Found only in the text's last part, which is not fit to be shown.
SILENCES = {
    "ConnectionRefused": "the connection was refused",
    "dns error": "the name was not found",
    "InvalidCertificate": "its TLS certificate is not trusted",
    "InvalidContentType": "it does not speak https",
    "TimedOut": "the request timed out",
    "HTTP error": "the connection broke",
}


class BucketError(OSError):
    """Its text is a whole message, with no secret in it."""


class ObjectChanged(OSError):
    """An object is no longer the one that was pinned."""


class Kind(enum.Enum):
    NO_OBJECT = enum.auto()
    CHANGED = enum.auto()
    NO_ANSWER = enum.auto()
    BUSY = enum.auto()
    EXPIRED = enum.auto()  # or there are no credentials to be had
    DENIED = enum.auto()
    WRONG_REGION = enum.auto()
    NO_BUCKET = enum.auto()
    REJECTED = enum.auto()


class Failure(NamedTuple):
    kind: Kind
    cause: str


def understand(error: BaseException) -> Failure:
    text, _, details = str(error).partition("\n\nDebug source:")
    cause = _cause(text, details)
    if LOGIN.search(text):
        return Failure(Kind.EXPIRED, f"no token could be had, since {cause}")
    return Failure(_kind(error, text), cause)


def _cause(text: str, details: str) -> str:
    host = HOST.search(text)
    who = host[1] if host else "the server"
    if status := STATUS.search(text):
        # Never the whole reply, in which S3 repeats the key's id and the session's token.
        said = [status[1].strip(), _element("Code", text), redacted(_element("Message", text))]
        return f"{who} answered {': '.join(filter(None, said))}".rstrip(".")
    if REDIRECT in text:
        return f"{who} says that the bucket is in another region"
    for sign, silence in SILENCES.items():
        if sign in text + details:
            return f"{who} gave no answer: {silence}"
    return redacted(PREAMBLE.sub("", text.partition("\n")[0]))


def _kind(error: BaseException, text: str) -> Kind:
    from obstore import exceptions

    code = _element("Code", text)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return Kind.NO_BUCKET
    if isinstance(error, FileNotFoundError):
        return Kind.NO_OBJECT
    if isinstance(error, exceptions.PreconditionError):
        return Kind.CHANGED
    if isinstance(error, exceptions.AlreadyExistsError):
        return Kind.BUSY
    if isinstance(error, exceptions.UnauthenticatedError):
        return Kind.EXPIRED
    if status := STATUS.search(text):
        return _kind_of_reply(int(status[2]), code)
    if REDIRECT in text:
        return Kind.WRONG_REGION
    return Kind.NO_ANSWER if isinstance(error, exceptions.GenericError) else Kind.REJECTED


def _kind_of_reply(status: int, code: str) -> Kind:
    if code in BUSY_CODES or status in (408, 409, 429) or (status >= 500 and status != 501):
        return Kind.BUSY
    if code == "AuthorizationHeaderMalformed":
        return Kind.WRONG_REGION
    # The reply to a HEAD has no code, and S3 gives its 400 for a token that has expired.
    if code in EXPIRED_CODES or status == 401 or (status == 400 and not code):
        return Kind.EXPIRED
    return Kind.DENIED if status == 403 else Kind.REJECTED


def _element(name: str, xml: str) -> str:
    """Its first line."""
    match = re.search(f"<{name}>([^<\n]*)", xml)
    return match[1] if match else ""
