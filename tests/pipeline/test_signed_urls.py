"""What is a secret in a URL, and what only names the data."""

import pytest

from pipeline.base.signed_urls import without_secrets

FILE = "https://example.org/a.csv"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"{FILE}?X-Amz-Date=1&X-Amz-Credential=k&X-Amz-Signature=s", FILE),
        (f"{FILE}?versionId=7&AWSAccessKeyId=k&Signature=s&Expires=1", f"{FILE}?versionId=7"),
        (f"{FILE}?X-Goog-Expires=9&X-Goog-Signature=s", FILE),
        (f"{FILE}?sv=1&se=2&sp=r&sr=b&skoid=3&sig=s%3D", FILE),
        (f"{FILE}?id=5&access_token=s", f"{FILE}?id=5"),
        ("https://me:s@example.org/a.csv", FILE),
        ("sftp://me:s@example.org/a.csv", "sftp://example.org/a.csv"),
    ],
)
def test_secrets_and_what_changes_with_them_are_dropped(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    "name",
    [
        *(FILE, f"{FILE}?", f"{FILE}?download=true&st=ohio#top", "rows?.csv", "s3://b/a?token=1"),
        *("hf://datasets/a/b@refs/convert/parquet", "abfs://rows@account/a.csv"),
    ],
)
def test_any_other_name_is_unchanged(name):
    assert without_secrets(name) == name
