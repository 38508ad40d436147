"""obstore reads nothing in ~/.aws, so botocore finds the endpoint, region and credentials."""

import functools
import http.client
import os
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from pipeline.base.errors import JobError
from pipeline.base.locations import BucketUrl

# obstore asks again five minutes before this, and botocore renews what is about to expire.
CREDENTIALS_LAST = timedelta(minutes=6)
REGION_SECONDS = 5


def settings(bucket: BucketUrl, region: str | None) -> dict[str, Any]:
    import botocore.session
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError

    if bucket.bucket.endswith(("--x-s3", "--xa-s3")):
        raise JobError(
            f"{bucket} is a directory bucket (S3 Express), which does not list its objects in "
            "order. Use a general purpose bucket."
        )
    session = botocore.session.Session()
    try:
        profile = session.get_scoped_config()
        bundle = session.get_config_variable("ca_bundle")
        options = {"root_certificate": Path(bundle).expanduser().read_bytes()} if bundle else {}
    except (BotoCoreError, OSError) as error:
        raise JobError(
            f"The settings for {bucket} cannot be used: {error}. Check AWS_PROFILE, AWS_CA_BUNDLE "
            "and the files in ~/.aws."
        ) from None
    endpoint = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
    return {
        "endpoint": endpoint or os.environ.get("AWS_ENDPOINT"),
        "region": region or os.environ.get("AWS_REGION") or session.get_config_variable("region"),
        "credential_provider": functools.partial(_credentials, session),
        "client_options": options,
        "disable_bulk_delete": True,  # not every server has it
    }


def find_region(bucket: BucketUrl, endpoint: str | None) -> str | None:
    """S3 names it in its reply to a HEAD of the bucket, even in a refusal."""
    url = f"{(endpoint or 'https://s3.amazonaws.com').rstrip('/')}/{bucket.bucket}"
    request = urllib.request.Request(url, method="HEAD")
    try:
        reply = urllib.request.urlopen(request, timeout=REGION_SECONDS)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    except (OSError, http.client.HTTPException):
        return None
    with reply:
        return reply.headers.get("x-amz-bucket-region")


def _credentials(session: Any) -> dict[str, Any]:
    found = session.get_credentials()
    if found is None:
        raise LookupError("no credentials were found")
    keys = found.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key.strip(),
        "secret_access_key": keys.secret_key.strip(),
        "token": keys.token and keys.token.strip(),
        "expires_at": datetime.now(UTC) + CREDENTIALS_LAST,
    }
