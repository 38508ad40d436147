"""Makes obstore's client from each cloud's usual variables and files."""

import importlib.util
import os
import re
from datetime import timedelta
from typing import Any, NamedTuple

from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl
from pipeline.store.buckets import aws

CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\w:]+\])(:\d+)?(/[\w./-]*)?", re.ASCII)
# obstore's own retries reuse a request's signature, which S3 accepts for only so long.
OWN_RETRIES = {"max_retries": 100, "retry_timeout": timedelta(minutes=4)}


class Cloud(NamedTuple):
    store: str  # obstore's class
    endpoint_variable: str
    fixed_secrets: tuple[str, ...]  # variables, whose values no running process can renew
    login: str


CLOUDS = {
    "s3": Cloud(
        "S3Store",
        "AWS_ENDPOINT_URL",
        ("AWS_SECRET_ACCESS_KEY",),
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a "
        "role. A public bucket is read with AWS_SKIP_SIGNATURE=true.",
    ),
    "gs": Cloud(
        "GCSStore",
        "GOOGLE_BASE_URL",
        ("GOOGLE_BEARER_TOKEN",),
        "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`, or "
        "give the machine a service account. A public bucket is read with "
        "GOOGLE_SKIP_SIGNATURE=true.",
    ),
    "az": Cloud(
        "AzureStore",
        "AZURE_STORAGE_ENDPOINT",
        (
            "AZURE_STORAGE_TOKEN",
            "AZURE_STORAGE_KEY",
            "AZURE_STORAGE_ACCOUNT_KEY",
            "AZURE_STORAGE_SAS_TOKEN",
            "AZURE_STORAGE_CONNECTION_STRING",
        ),
        "Set AZURE_STORAGE_ACCOUNT, and AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, or set "
        "AZURE_USE_AZURE_CLI=true after `az login`, or give the machine a managed identity.",
    ),
}


class Connection(NamedTuple):
    store: Any
    endpoint: str | None = None  # None for the cloud's own
    region: str | None = None


def connect(
    bucket: BucketUrl, seconds: int, region: str | None = None, own_retries: bool = False
) -> Connection:
    """Makes no request. One is given up after `seconds` in which no byte has come back."""
    needed = ["obstore", "botocore"] if bucket.scheme == "s3" else ["obstore"]
    if not all(map(importlib.util.find_spec, needed)):
        raise JobError(f"{bucket} needs the extra `buckets`. Run: pip install {' '.join(needed)}")
    import obstore

    cloud = CLOUDS[bucket.scheme]
    settings = _settings(bucket, region)
    endpoint = settings.get("endpoint") or settings.get("base_url")
    if endpoint and not ENDPOINT.fullmatch(endpoint):  # not shown: it may hold a password
        raise JobError(
            f"The endpoint for {bucket} must be http://HOST or https://HOST, with at most a port "
            f"and a path. Check {cloud.endpoint_variable}."
        )
    settings["client_options"] = settings.get("client_options", {}) | {
        "allow_http": bool(endpoint and endpoint.startswith("http:")),
        "read_timeout": timedelta(seconds=seconds),
        "timeout": timedelta(days=1),
    }
    settings["retry_config"] = OWN_RETRIES if own_retries else {"max_retries": 0}
    try:
        store = getattr(obstore.store, cloud.store)(bucket.bucket, **settings)
    except (obstore.exceptions.BaseError, ValueError) as error:
        # What follows a colon or a quote can be the secret that could not be parsed.
        cause = re.split('[:"\n]', str(error).partition("error: ")[2])[0]
    else:
        return Connection(store, endpoint, settings.get("region"))
    raise JobError(f"The settings for {bucket} cannot be used: {cause}. {cloud.login}")


def fixed_secret(bucket: BucketUrl) -> str | None:
    """The variable that holds the credentials, if one does."""
    return next(filter(os.environ.get, CLOUDS[bucket.scheme].fixed_secrets), None)


def _settings(bucket: BucketUrl, region: str | None) -> dict[str, Any]:
    """Those that obstore would not find by itself, and the endpoint."""
    if bucket.scheme == "s3":
        settings = aws.settings(bucket, region)
    elif bucket.scheme == "az":
        settings = _azure_settings()
    else:
        settings = {"base_url": os.environ.get("GOOGLE_BASE_URL")}
    return {name: value for name, value in settings.items() if value}


def _azure_settings() -> dict[str, Any]:
    """The variables of the `az` command."""
    variable = os.environ.get
    pairs = re.findall("([^;=]+)=([^;]*)", variable("AZURE_STORAGE_CONNECTION_STRING", ""))
    fields = dict(pairs)
    endpoint = fields.get("BlobEndpoint")
    if not endpoint and {"AccountName", "EndpointSuffix"} <= fields.keys():
        endpoint = f"https://{fields['AccountName']}.blob.{fields['EndpointSuffix']}"
    return {
        "account_name": variable("AZURE_STORAGE_ACCOUNT") or fields.get("AccountName"),
        "account_key": variable("AZURE_STORAGE_KEY") or fields.get("AccountKey"),
        "sas_key": fields.get("SharedAccessSignature"),
        "endpoint": variable("AZURE_STORAGE_ENDPOINT") or variable("AZURE_ENDPOINT") or endpoint,
    }
