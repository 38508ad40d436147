import gzip
import json
import lzma
import pickle
import random
from datetime import datetime
from unittest.mock import Mock

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.base.errors import JobError, RowError
from pipeline.sources.in_memory import save_rows
from pipeline.sources.opening import dataset_keys
from pipeline.sources.tables import SAVED_INPUTS
from tests.support.sources import JSONL, ROWS, WRITERS, read, scanned


@pytest.mark.parametrize("name", WRITERS)
def test_any_range_of_any_format_in_any_order(tmp_path, name):
    WRITERS[name](tmp_path / name)
    source, count, columns = scanned(tmp_path / name)
    assert count == 700
    chance = random.Random(0)
    for start, stop in [
        (0, 1),
        (1, 700),
        *(sorted(chance.sample(range(701), 2)) for _ in range(9)),
    ]:
        rows = source.read(start, stop, columns, ["id", "prompt"])
        assert rows.values == rows.table.to_pylist() == ROWS[start:stop]
    sent = pickle.dumps(source.read(0, 700, columns, ["prompt"]))
    assert pickle.loads(sent).values == [{"prompt": row["prompt"]} for row in ROWS]
    assert sent.count(b'say, "699"') == 1
    assert [scanned(tmp_path / name, limit=n)[1] for n in (0, 257, 999)] == [0, 257, 700]


def test_a_worker_gets_the_wanted_cells_as_they_were_written(file):
    rows = [
        {"text": "a", "ids": [1, None], "odd": 1, "seed": 1},
        {"text": None, "odd": "1", "Seed": 2},
        {"ids": [], "odd": [2**63, 0]},
    ]
    lines = [json.dumps(row | {"other": "x"}) for row in rows]
    source, count, columns = scanned(file("a.jsonl", "\n".join([*lines, "{"])))
    read_rows = source.read(0, count, columns, ["ids", "odd", "seed", "text"])
    *values, error = pickle.loads(pickle.dumps(read_rows)).values
    assert repr(values) == repr(read_rows.values[:-1]) == repr(rows)
    assert error.code == "bad_row"


def test_csv_cells_stay_text(file):
    cells = ["NA", "null", "None", "007", "1.0", " padded ", "a\r\nb", "x" * 200_000, "2024-01-02"]
    text = "\ufeffprompt,n\r\n" + "".join(f'"{cell}",\r\n\r\n,\r\n' for cell in cells)
    assert read(file("a.csv", text)).values == [{"prompt": cell, "n": ""} for cell in cells]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,n\nok,1\n"open,2\nlost,3\n', "line 3 is badly quoted"),
        ("a.jsonl", JSONL.encode("utf-16"), "No row .* see the key encoding"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-99], "Cannot read"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-99], "Cannot read"),
        ("a.json", '[{"prompt": "a"}, \n{"prompt": ]', "item 2, line 2 is not valid JSON"),
        ("a.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "goes on after its array"),
        ("a.jsonl", "nonsense\n", "No row .* line 1 is not valid JSON"),
        ("a.jsonl.gz", "not gzip", "Cannot read"),
        ("a.parquet", "not Parquet", "Cannot read"),
        ("a.json", '[{"n": ' + "9" * 5000 + "}]", "item 1 has a number with too many digits"),
        ("a.xlsx", "", "save a spreadsheet as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_names_the_cause(file, name, content, message):
    with pytest.raises(JobError, match=message):
        read(file(name, content))


def test_a_broken_line_is_one_error_and_shifts_nothing(file):
    broken = [b"{oops", b"[1]", b'{"prompt": "\\ud83d"}', b'{"prompt": "\xff"}']
    broken += [b'{"a":' + b"[" * depth + b"]" * depth + b"}" for depth in (200, 100_000)]
    lines = ['{"prompt": "2024-01-02 \u2028 \\ud83d\\ude00\\u0000"}'.encode(), b"", *broken]
    rows = read(file("a.jsonl", b"\xef\xbb\xbf" + b"\r\n".join([*lines, b'{"prompt": "end"}'])))
    first, *errors, last = rows.values
    assert (first, last) == ({"prompt": "2024-01-02 \u2028 😀\0"}, {"prompt": "end"})
    assert all(isinstance(error, RowError) for error in errors)
    assert [e.message[:15] for e in errors] == [f"a.jsonl, line {n}" for n in range(3, 9)]
    assert rows.table["prompt"].null_count == 6


def test_text_lines(file):
    rows = read(file("a.txt", "one\r\n\n  \n two\u2028lines \nlast"))
    assert rows.values == [{"text": text} for text in ("one", " two\u2028lines ", "last")]


def test_json_types_are_settled_without_loss(jsonl):
    odd = [1, "1", 1.5, True, {}, [1, "a"], 2**70]
    rows = [{"odd": value, "big": None, "never": None, "meta": {"a": []}} for value in odd]
    rows.append({"big": 2**53 + 1, "late": "x", "meta": {"a": [1], "b": "c"}})
    table = read(jsonl(rows)).table
    assert [json.loads(text) for text in table["odd"].to_pylist()[:-1]] == odd
    assert table.slice(7).to_pylist() == [rows[-1] | {"odd": None, "never": None}]
    assert table.schema.field("never").type == pa.string()


def test_parquet_columns_keep_their_types(tmp_path):
    table = pa.table(
        {
            "when": pa.array([datetime(2024, 1, 2), None], pa.timestamp("ns", "UTC")),
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "bytes": [b"\xff", b""],
            "small": pa.array([1, None], pa.int8()),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet").table == table


def test_a_saved_dataset_with_splits(tmp_path):
    parts = {"train": ROWS[:3], "test": ROWS[3:5]}
    splits = {name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read(tmp_path, split="test").values == parts["test"]
    with pytest.raises(JobError, match="Set split .* train, test"):
        read(tmp_path)
    assert dataset_keys(str(tmp_path)) == {"split"}


@pytest.mark.parametrize("subset", [None, "tpyo"])
def test_a_subset_is_asked_for_by_our_key(file, tmp_path, monkeypatch, subset):
    configs = "".join(f"- config_name: {name}\n  data_files: a.jsonl\n" for name in ("en", "de"))
    file("README.md", f"---\nconfigs:\n{configs}---\n"), file("a.jsonl", JSONL)
    load = datasets.load_dataset
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, **__: Mock(sha="0" * 40))
    monkeypatch.setattr(
        "datasets.load_dataset", lambda _, name, **keys: load(str(tmp_path), name, streaming=True)
    )
    with pytest.raises(JobError, match=r"^Set subset to one of .* org/data: \['en', 'de'\].$"):
        read("org/data", subset=subset)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "saved"])
def test_only_the_columns_that_are_asked_for_are_kept(tmp_path, name):
    WRITERS[name](tmp_path / name)
    source, _, columns = scanned(tmp_path / name)
    for start, names in [(0, ["id"]), (2, []), (4, ["prompt"]), (299, [])]:
        rows = source.read(start, start + 2, columns.only(names), names)
        assert rows.table.column_names == names
        assert rows.values == [{key: row[key] for key in names} for row in ROWS[start : start + 2]]


def test_a_single_row_from_python_is_never_a_table(tmp_path, caplog):
    row = {"prompt": ["a", "b"]}
    assert read(save_rows([row], tmp_path / SAVED_INPUTS)).values == [row]
    assert not caplog.text
