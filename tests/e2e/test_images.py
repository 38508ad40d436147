"""LLaVA-OneVision against Transformers, and images in each form that a row can hold."""

import base64
import io
import threading

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import pipeline
from pipeline.base.errors import JobError
from pipeline.launch import supervisor
from pipeline.launch.pool import WorkerPool
from pipeline.prompts import images
from tests.support.doubles import Script
from tests.support.jobs import no_weights, summary
from tests.support.model_files import save_llava

JOB = ["sampling.temperature=1", "sampling.logprobs=0", "engine.max_num_batched_tokens=23"]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return save_llava(tmp_path_factory.mktemp("llava"))


def png(height, width, seed=0):
    pixels, file = np.random.default_rng(seed).integers(256, size=(height, width, 3)), io.BytesIO()
    PIL.Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


@torch.no_grad()
def expected_logprobs(llava, text, files, completion):
    _, model, tokenizer, processor = llava
    inputs, counts = {}, []
    if files:
        inputs = processor([[PIL.Image.open(io.BytesIO(f)) for f in files]], return_tensors="pt")
        counts = map(len, model.model.get_image_features(**inputs).pooler_output)
    marks = "".join("<image>" * count for count in counts)
    prompt = tokenizer.encode(f"<user>{marks}\n{text}<bot>", add_special_tokens=False)
    logits = model(torch.tensor([prompt + completion]), **inputs).logits[0, len(prompt) - 1 : -1]
    return len(prompt), logits.log_softmax(-1)[range(len(completion)), completion].numpy()


ALBUMS = [[], [png(20, 50)], [png(20, 50, 1)], [png(70, 64)], [png(9, 5), png(30, 30)], [png(1, 3)]]


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_images_match_transformers(run, llava, tmp_path, kernels):
    pq.write_table(pa.table({"q": ["What?"] * 6, "pictures": ALBUMS}), tmp_path / "rows.parquet")
    job = [*JOB, f"engine.kernels={kernels}", "sampling.stop_token_ids=[267]"]
    rows = pipeline.load(run(*job, model=llava[0], data=tmp_path / "rows.parquet"))
    for files, row in zip(ALBUMS, rows.itertuples(), strict=True):
        length, logprobs = expected_logprobs(llava, "What?", files, row.token_ids.tolist())
        assert row.prompt_tokens == length
        assert abs(row.token_logprobs - logprobs).max() < 1e-4


@pytest.mark.parametrize("layout", ["dp=2", pytest.param("pp=2", marks=pytest.mark.slow)])
def test_blocks_are_shared_by_equal_images_only_and_no_bit_changes(run, llava, jsonl, layout):
    rows = [{"prompt": "Same text", "image": url(png(40, 40, i % 3))} for i in range(9)]
    job = [f"model={llava[0]}", f"data={jsonl(rows)}"]
    output = run(*job)
    alone = run(*job, layout, "engine.prefix_cache=false", "engine.max_num_batched_tokens=7")
    assert pq.read_table(output) == pq.read_table(alone)
    table = pipeline.load(output)
    assert table.logprob.nunique() == table.request_hash.nunique() == 3
    assert summary(output)["computed_prompt_tokens"] < summary(alone)["computed_prompt_tokens"] / 2


def test_every_form_of_an_image_makes_the_same_request(run, llava, tmp_path, jsonl):
    data = png(20, 50)
    for name, content in (("a", data), ("b", png(9, 9))):
        (tmp_path / "rows" / name).mkdir(parents=True)
        (tmp_path / "rows" / name / "x.png").write_bytes(content)

    def chat(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]

    jsonl([{"messages": "Hi", "image_path": "x.png"}], "rows/b/rows.jsonl")
    forms = [
        {"messages": "Hi", "image_path": "x.png"},
        {"messages": "Hi", "image_path": [url(data)]},
        {"messages": [{"role": "user", "content": "Hi"}], "image_path": "x.png"},
        {"messages": chat({"type": "image"}), "image_path": str(tmp_path / "rows/a/x.png")},
        {"messages": chat({"type": "image", "path": "x.png"})},
        {"messages": chat({"type": "image_url", "image_url": {"url": url(data)}})},
    ]
    jsonl(forms, "rows/a/rows.jsonl")
    saved = datasets.Dataset.from_dict({"question": ["Hi"], "photo": [{"bytes": data}]})
    saved.cast_column("photo", datasets.Image()).save_to_disk(tmp_path / "saved")
    *hashes, other, from_saved = (
        digest
        for name in ("rows/*/*.jsonl", "saved")
        for digest in pipeline.load(run(model=llava[0], data=tmp_path / name, engine=Script()))[
            "request_hash"
        ]
    )
    assert set(hashes) == {from_saved} and len(hashes) == 6 and other != from_saved


def test_a_bad_image_is_an_error_row(run, llava, jsonl, tmp_path):
    PIL.Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "cut.png").write_bytes(png(30, 30)[:200])
    cases = {
        "absent.png": "no such file",
        "rows.jsonl": "is no JPEG",
        "cut.png": "truncated",
        "huge.png": "9000 x 9000 pixels",
        "http://127.0.0.1:9/x.png": "not fetched",
        "data:;base64,a": "cannot be used",
        7: "it is int",
    }
    rows = [{"prompt": "Hi", "image": source} for source in cases]
    rows += [{"prompt": "Hi", "image": ["cut.png"] * (images.MAX_IMAGES + 1)}]
    rows += [{"prompt": "<image><image>", "image": url(png(5, 5))}, {"prompt": "Hi"}]
    table = pipeline.load(run(model=llava[0], data=jsonl(rows), engine=Script()))
    for error, words in zip(
        table.error, [*cases.values(), "may have 256", "2 image"], strict=False
    ):
        assert words in error
    assert table.error_code.fillna("").tolist() == ["bad_image"] * 8 + ["bad_row", ""]


def test_truncation_cuts_text_and_spares_images(run, llava, jsonl):
    rows = [{"prompt": "z" * 200, "image": url(png(size, size))} for size in (16, 48)]
    job = ["prompt.max_tokens=80", "prompt.truncate=right", f"data={jsonl(rows)}"]
    table = pipeline.load(run(*job, model=llava[0], engine=Script()))
    assert table.prompt_tokens[0] == 80 and table.error_code[1] == "prompt_too_long"


def test_a_text_model_refuses_images(run, jsonl):
    chat = [{"role": "user", "content": [{"type": "image", "path": "x.png"}]}]
    data = jsonl([{"messages": chat, "image": "x.png"}, {"messages": "Hi"}])
    assert "takes only text" in pipeline.load(run(data=data, engine=Script())).error[0]
    with pytest.raises(JobError, match="takes only text"):
        run("prompt.images=image", data=data, engine=no_weights)


def test_a_worker_that_waits_for_an_image_has_not_hung(run, llava, jsonl, file, monkeypatch):
    asked, waited = threading.Event(), threading.Event()
    hangs = WorkerPool.hangs

    def slow_read(path):
        asked.set()
        assert waited.wait(60)
        return images.read_image_file(path)

    def hangs_after_an_hour(pool, seconds):
        if not asked.is_set() or waited.is_set():
            return hangs(pool, seconds)
        pool.live[0].stalled_seconds += 3600
        waited.set()
        return hangs(pool, seconds)

    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(supervisor, "read_image_file", slow_read)
    monkeypatch.setattr(WorkerPool, "hangs", hangs_after_an_hour)
    file("a.png", png(9, 5))
    output = run(model=llava[0], data=jsonl([{"prompt": "What?", "image": "a.png"}]))
    assert waited.is_set()
    assert [worker["death"] for worker in summary(output)["workers"]] == [None]
