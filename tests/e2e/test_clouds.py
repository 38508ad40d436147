"""Whole jobs on mocks of the clouds that have no server here."""

import pytest

import pipeline
from pipeline.base.locations import location
from pipeline.store.opening import open_storage
from tests.support.clouds import MockCloud
from tests.support.s3 import SECRET


@pytest.mark.buckets
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_job_gives_what_it_gives_on_a_disk(scheme, run, jsonl, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_TOKEN")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"sv=1&sig={SECRET}")
    data = jsonl([f"Question {number}" for number in range(20)])
    expected = pipeline.load(run(data=data))
    with MockCloud(scheme, monkeypatch) as cloud:
        open_storage(location(cloud.url, "url")).put(data.name, data.read_bytes())
        output = run(data=f"{cloud.url}/{data.name}", output=f"{cloud.url}/out")
        assert pipeline.load(output).equals(expected)
    assert "run/out/_SUCCESS" in cloud.blobs
    assert not any(SECRET.encode() in blob.data for blob in cloud.blobs.values())
