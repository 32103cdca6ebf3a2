import gzip
import json
import tracemalloc
from statistics import mean, median

import pytest

from tailrace_tools.datasets.records import MAX_RECORD_CHARACTERS, DatasetError
from tailrace_tools.datasets.rows import read_rows
from tests.helpers import ROOT
from tests.serving import tailrace

ROWS = [
    {"task_id": 0, "prompt": "héllo\u2028🦀", "input_ids": None, "output_tokens": 3},
    {"task_id": 1, "prompt": None, "input_ids": [5, 6], "output_tokens": 10},
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CLEAN = lines(ROWS)
SAVED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-le"),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\n")).encode(),
    "no last newline": CLEAN.strip().encode(),
    "array": json.dumps(ROWS, indent=2).encode(),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "joined files": b"".join(lines([row]).encode("utf-8-sig") for row in ROWS),
    "extra keys": lines(row | {"note": [1], "media_paths": None, "lora_request": None} for row in ROWS).encode(),
    "quoted numbers": CLEAN.replace("[5, 6]", '["5", "6"]')
    .replace(": 10", ': "10"')
    .replace(": 1,", ': "1",')
    .encode(),
    "floats": CLEAN.replace("[5, 6]", "[5.0, 6.0]").replace(": 10", ": 10.0").encode(),
    "no task_id": lines({key: row[key] for key in row if key != "task_id"} for row in ROWS).encode(),
    "old name": CLEAN.replace("input_ids", "logits").encode(),
}


def read(tmp_path, data, **options):
    (tmp_path / "d.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_rows(tmp_path / "d.jsonl", **options)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    rows = [(row.task_id, list(row.content), row.output_tokens) for row in read(tmp_path, SAVED[form])]
    assert rows == [(0, list("héllo\u2028🦀"), 3), (1, [5, 6], 10)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "a"}', "output_tokens is missing"),
        ('{"prompt": "a", "output_tokens": 0}', "output_tokens must be a whole number, at least 1, not 0"),
        ('{"prompt": "a", "output_tokens": 1.5}', "output_tokens must be"),
        ('{"prompt": "a", "output_tokens": "1.000"}', "output_tokens must be"),
        ('{"prompt": "a", "output_tokens": true}', "output_tokens must be"),
        ('{"prompt": "a", "output_tokens": NaN}', "output_tokens must be"),
        ('{"output_tokens": 1, "input_ids": []}', "the row needs prompt or input_ids"),
        ('{"prompt": 7, "output_tokens": 1}', "prompt must be text"),
        ('{"input_ids": [1, -2], "output_tokens": 1}', r"input_ids\[1\] must be"),
        ('{"input_ids": [[1]], "output_tokens": 1}', r"input_ids\[0\] must be"),
        ('{"input_ids": 4, "output_tokens": 1}', "input_ids must be a list"),
        ('{"input_ids": [1], "output_tokens": 1, "media_paths": ["a.png"]}', "media_paths goes with a prompt"),
        ('{"prompt": "a", "output_tokens": 1, "media_paths": [1]}', "media_paths must be a list of paths"),
        ('{"prompt": "a", "output_tokens": 1, "lora_request": {"lora_path": "x"}}', "lora_request needs lora_name"),
        ('{"prompt": "a", "output_tokens": 1, "lora_request": 7}', "lora_request must be an object"),
        ('{"hash_ids": [1], "input_length": 513, "output_length": 1}', "hash_ids has 1 ids"),
        (
            '{"hash_ids": [1], "input_length": 10000000000, "output_length": 1}',
            "input_length is 10000000000, and the limit is 2,097,152",
        ),
        (
            '{"hash_ids": [1], "input_length": 1, "output_length": 1e30}',
            "output_length is 1e.30, and the limit is 2,147,483,647",
        ),
        ('{"prompt": "a", "output_tokens": 2147483648}', "output_tokens is 2147483648, and the limit is 2,147,483,647"),
        ('{"input_ids": [2147483648], "output_tokens": 1}', r"input_ids\[0\] is 2147483648, and the limit is"),
        ('{"prompt": "a", "output_tokens": 1', "not JSON"),
        ("[1, 2]", "a row must be a JSON object"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(tmp_path, row, message):
    with pytest.raises(DatasetError, match=rf"d\.jsonl, line 4: {message}"):
        read(tmp_path, CLEAN + "\n" + row + "\n" + CLEAN)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "has no rows"),
        (json.dumps(ROWS)[:-1], "never closed"),
        (gzip.compress(CLEAN.encode())[:-9], "cannot read"),
        (b'\n{"prompt": "\xe9"}', "line 2: the bytes are not utf-8"),
    ],
)
def test_a_bad_file(tmp_path, data, message):
    with pytest.raises(DatasetError, match=message):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("name", "count", "scale", "message"),
    [
        ("hash_ids", 200_000, 1, "hash_ids has 200,000 ids, and the limit is 4,096"),
        ("input_ids", 2**21 + 1, 1, "input_ids has 2,097,153 ids, and the limit is 2,097,152"),
        ("hash_ids", 1, 1e6, "input_length is 100,000,000 after --scale, and the limit is 2,097,152"),
        ("hash_ids", 1, 1e308, "output_length is .* after --scale, and the limit is"),
    ],
)
def test_a_prompt_that_no_request_could_hold(tmp_path, name, count, scale, message):
    row = {name: [1] * count, "input_length": 100, "output_length": 1, "output_tokens": 1}
    with pytest.raises(DatasetError, match=rf"d\.jsonl, line 1: {message}"):
        read(tmp_path, lines([row]), scale=scale)


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        (b'{"prompt": "', b"a", "the row is longer than the limit of 16,777,216 characters"),
        (b'{"prompt": ', b" ", "the row is longer than the limit"),
        (b'{"prompt": oops', b"a", "not JSON"),
        (b"", b" ", "a row must be a JSON object"),
    ],
)
def test_a_huge_line_is_never_held_whole(tmp_path, start, filler, message):
    huge = gzip.compress(filler * MAX_RECORD_CHARACTERS, 1) * (5 if filler == b" " and not start else 100)
    data = gzip.compress(CLEAN.replace("🦀", "").encode() + start) + huge + gzip.compress(b"7")
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError, match=rf"d\.jsonl, line 3: {message}"):
            read(tmp_path, data)
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_RECORD_CHARACTERS
    finally:
        tracemalloc.stop()


def test_lines_are_counted_across_the_pieces_of_a_large_file(tmp_path):
    large = lines([{"prompt": "é" * 700_000, "output_tokens": 1}] * 3).replace("\n", "\r\n").encode()
    assert [len(row.content) for row in read(tmp_path, large)] == [700_000] * 3
    for last, message in ((b"\n{", "not JSON"), (b'\n"\xe9"', "the bytes are not utf-8")):
        with pytest.raises(DatasetError, match=f"line 5: {message}"):
            read(tmp_path, large + last)


def test_equal_hash_ids_share_a_prefix_at_any_scale(tmp_path):
    trace = [{"timestamp": 5, "input_length": 1100, "output_length": 40, "hash_ids": [0, ids, 9]} for ids in (1, 1, 2)]
    rows = read(tmp_path, lines(trace), scale=1 / 16, timed=True)
    first, same, other = (row.prompt(1000) for row in rows)
    assert first == same and first[:32] == other[:32] and first[32:64] != other[32:64] and max(first) < 1000
    assert (len(first), rows[0].output_tokens, rows[0].timestamp_ms) == (69, 2, 5)


@pytest.mark.skipif(not (ROOT.parent / "shared").exists(), reason="the workloads are not beside the checkout")
def test_the_real_workloads():
    mixed, trace = (
        read_rows(ROOT.parent / f"shared/workloads/{name}.jsonl") for name in ("mixed", "mooncake_conversation")
    )
    assert (sum(len(row.content) for row in mixed), sum(row.output_tokens for row in mixed)) == (5324, 2431)
    assert len(trace) == 12_031 and len(trace[0].prompt(100)) == 6758


@pytest.mark.warm_start
def test_synthetic_datasets(tmp_path):
    def make(*flags):
        return read(tmp_path, tailrace("bench", "dataset", "--num_requests", 500, *flags).stdout)

    rows = make(
        "--input-tokens", "uniform:5,9", "--output-tokens", "normal:50,5", "--prefix-tokens", 20, "--prefixes", 3
    )
    assert {len(row.content) for row in rows} == set(range(25, 30)) and 49 < mean(
        row.output_tokens for row in rows
    ) < 51
    assert len({tuple(row.content[:20]) for row in rows}) == 3 < len({tuple(row.content) for row in rows})
    rows = make("--input-tokens", 7, "--output-tokens", "lognormal:100,1", "--vocab-size", 10)
    assert {token for row in rows for token in row.content} == set(range(10))
    assert 85 < median(row.output_tokens for row in rows) < 115 < mean(row.output_tokens for row in rows)
    assert "uniform:LEAST,MOST" in tailrace("bench", "dataset", "--input-tokens", "uniform:9,5").stderr
