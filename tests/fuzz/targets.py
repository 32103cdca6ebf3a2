"""The parsers that we wrote, each as a function of arbitrary bytes that fails only on a fault of ours."""

import contextlib
import functools
import hmac
import io
import json
import math
import mmap
import os
import tempfile
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import click
import gguf
import numpy as np
from google.protobuf.message import DecodeError
from llguidance import LLMatcher
from PIL import ExifTags, Image
from tailrace.v1.control_pb2 import ChatFormat, WorkerConfig

from tailrace import KeyFileError, RequestError
from tailrace._inputs import Conversation, Options, build_request
from tailrace._result_parts.reply import join_pieces
from tailrace._result_parts.reply_parser import ReplyParser, load_templates
from tailrace_executor.chat_format import TOOL_CALL_PARSERS, describe_chat_format
from tailrace_executor.engine import EngineContext
from tailrace_executor.steering.grammar_text import GrammarWriter
from tailrace_executor.worker.config import resolve_config
from tailrace_executor.worker.health import LoopProgress
from tailrace_executor.worker.identity import Identity
from tailrace_executor.worker.loader import load
from tailrace_executor.worker.loop import EngineLoop
from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_executor.worker.state.attachment import Attachment
from tailrace_executor.worker.telemetry.timeline import Timeline
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.auth.signing import Verifier, make_token, sign_call
from tailrace_rpc.datapath.ledger import LogitsBuffer
from tailrace_rpc.datapath.pipes import FrameChecker, Receiver, seal
from tailrace_rpc.gguf.header import read_header
from tailrace_rpc.images.payloads import decode_data_url
from tailrace_rpc.images.reading import open_file, to_rgb
from tailrace_rpc.internal.v1.frames_pb2 import Region, RequestFrame, ResultFrame
from tailrace_rpc.v1.control_pb2 import WorkerInfo
from tailrace_rpc.v1.inference_pb2 import GuidedDecodingParams
from tailrace_shm import ArenaReader, ArenaWriter
from tailrace_tools.batch.inputs import parse_job_row
from tailrace_tools.batch.results import parse_progress, result_line
from tailrace_tools.bench.null_engine import NULL_ENGINE
from tailrace_tools.config_file import read_config
from tailrace_tools.datasets.records import DatasetError, parse_records
from tailrace_tools.http_api.backend import Worker
from tailrace_tools.http_api.errors import ApiError
from tailrace_tools.http_api.openai.conversation import read_conversation
from tailrace_tools.http_api.openai.generation import sampling_params
from tailrace_tools.http_api.openai.requests import ChatRequest
from tailrace_tools.serve import serve

KEY, NOW = Key.from_root(bytes(32)), 1_800_000_000
GOOD_HEADERS = [make_token(KEY.derive(["stats"]), NOW + 5), sign_call(KEY, "w", "/m", b"", NOW, "0" * 32)]
GOOD_FRAME = seal(bytes(32), 1, 1, b"payload")
ARENA_BYTES = 16 * mmap.PAGESIZE


def header(data):
    text = data.decode("latin-1")
    with contextlib.suppress(RequestError):
        Verifier(KEY, "w").verify(text, "/m", b"", NOW)
        assert text in GOOD_HEADERS


def key_line(data):
    with contextlib.suppress(KeyFileError):
        key = Key.from_line(data.decode("latin-1"))
        assert Key.from_line(key.to_line()) == key


def frame(data):
    checker = FrameChecker(bytes(32))
    assert (checker.open(data) is not None) == (data == GOOD_FRAME)
    if opened := FrameChecker(bytes(32)).open(data + hmac.digest(bytes(32), data, "sha256")):
        assert seal(bytes(32), *opened[:3])[:-32] == data


@functools.cache
def _arena():
    return ArenaWriter(ARENA_BYTES)


def region(data):
    """What a worker says of the arena can be refused, but never gives a view outside it."""
    reader = ArenaReader(os.dup(_arena().descriptor))
    with contextlib.suppress(DecodeError, ValueError):
        said = Region.FromString(data)
        matrix = LogitsBuffer(functools.partial(reader.open_region, said.offset), said.rows, said.columns, said.dtype)
        view = matrix.memory.view(said.rows * matrix.row_bytes)
        view[:] = 1
        assert said.offset + len(view) <= ARENA_BYTES


@functools.cache
def _loop():
    config = WorkerConfig(
        model="m", engine=NULL_ENGINE, skip_tokenizer_init=True, max_seq_len=8, max_logits_bytes=1 << 21
    )
    config.post_processors["f"] = "tests.post_processors:whoami"
    loop = EngineLoop(
        load(resolve_config(config), EngineContext(), contextlib.ExitStack()),
        Identity(KEY),
        LoopCalls(),
        LoopProgress(),
        Timeline(""),
    )
    return loop, Receiver(loop.context)


def requests(data):
    """Frames, split at 0xFE 0xFE, from a client that has the key. None may raise in the engine loop, or leak."""
    loop, results = _loop()
    client = Attachment(loop.context, KEY, results.address, bytes(16))
    loop.attach(client, lambda reason: None)
    try:
        for part in data.split(b"\xfe\xfe"):
            with contextlib.suppress(DecodeError):
                loop._intake.receive(client, RequestFrame.FromString(part))
            loop._intake.catch_up(client, math.inf)
            loop._admission.fill_engine()
            loop._step()
            for outbox in client.outboxes:
                ResultFrame.FromString(outbox.command.delivery.frame.SerializeToString())
            loop._delivery.flush()
            held = {offset for request in client.requests.values() for offset, _ in request.regions}
            assert set(client.arena.regions) == held | client.settled_regions and not held & client.settled_regions
    finally:
        loop.detach(client)
        while results.socket.poll(0):
            results.socket.recv()
    assert not loop._running.requests and client.logits_bytes == 0


def _records(data, piece_bytes):
    with contextlib.suppress(DatasetError):
        return list(parse_records(io.BytesIO(data), "file", piece_bytes))


def records(data):
    """Where the pieces of a file end makes no difference to what is read."""
    assert repr(_records(data, 1)) == repr(_records(data, 7)) == repr(_records(data, 1 << 20))


def dataset_row(data):
    """Any row that is accepted gives a prompt, and a line of output from which its job can resume."""
    for _, record in _records(data, 1 << 20) or ():
        try:
            row = parse_job_row(record, 0, 1)
        except ValueError:
            continue
        assert len(row.prompt(100)) == len(row.content)
        assert not parse_progress([result_line(row, finish_reason="stop")], "file", [row]).remaining


_ROWS = [
    '{"task_id": "a", "messages": [{"role": "user", "content": "é"}], "text": 1e3, "input_text": null}',
    '{"input_ids": [1, "2"], "output_tokens": 3, "lora_request": {"lora_name": "a"}}',
    '{"hash_ids": [1, 2], "input_length": 600, "output_length": 1}',
    '"\\ud83e\\udd80"',
]
_JOB = [parse_job_row(record, line, 1) for line, record in _records("\n".join(_ROWS).encode(), 1 << 20)]


def results(data):
    """Resuming cuts off at most an unfinished last line, and counts no more rows as done than there are lines."""
    with contextlib.suppress(DatasetError):
        progress = parse_progress(io.BytesIO(data), "file", _JOB)
        assert b"\n" not in data[progress.whole_bytes :]
        assert len(_JOB) - len(progress.remaining) <= data.count(b"\n") + progress.lacks_newline


def gguf_header(data):
    """A file is refused with a ValueError, or all its tensors lie inside it."""
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(ValueError):
        Path(file.name).write_bytes(data)
        for tensor in read_header([file.name]).tensors.values():
            assert 0 <= tensor.start <= tensor.start + tensor.size <= len(data)


def _gguf_file():
    with tempfile.NamedTemporaryFile() as file:
        writer = gguf.GGUFWriter(file.name, "llama")
        writer.add_token_list(["a", "é"])
        writer.add_token_scores([0.5, 1.0])
        writer.add_uint16("split.count", 1)
        writer.add_tensor("w", np.zeros((1, 18), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(file.name).read_bytes()


def http_body(data):
    with contextlib.suppress(ApiError, RequestError):
        body = ChatRequest.parse(data)
        messages, arguments = read_conversation(body.messages, body, ChatFormat())
        conversation = Conversation(messages, True, arguments["chat_template_kwargs"], arguments["tools"])
        worker = Worker(llm=None, proxy=SimpleNamespace(info=WorkerInfo()), model_name="m")
        build_request(conversation, Options(sampling_params(worker, body), cache_salt=body.cache_salt), False)


def image(data):
    with contextlib.suppress(ValueError):
        assert to_rgb(open_file(decode_data_url(data) if data.startswith(b"data:") else data)).mode == "RGB"


def _image_files():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for kind, mode in (("JPEG", "CMYK"), ("PNG", "P"), ("PNG", "I;16"), ("WEBP", "RGBA"), ("GIF", "L")):
        Image.new(mode, (3, 2)).save(file := io.BytesIO(), kind, exif=exif)
        yield file.getvalue()


def config_file(data):
    with contextlib.suppress(ValueError):
        read_config(data, click.Context(serve), serve.params)


def reply(data):
    """Its first byte picks a convention for tool calls."""
    name = list(TOOL_CALL_PARSERS)[sum(data[:1]) % len(TOOL_CALL_PARSERS)]
    templates = load_templates(describe_chat_format("<think>", None, [], name).response_template_json, True)
    whole, by_character = (ReplyParser(templates, "", [{"name": "f"}]) for _ in range(2))
    text = data[1:].decode(errors="replace")
    ways = whole.feed(text) + whole.finish(), [*chain(*map(by_character.feed, text)), *by_character.finish()]
    one, other = (
        join_pieces([(kind, value if isinstance(value, str) else len(value)) for kind, value in way]) for way in ways
    )
    assert one == other


def guide(data):
    """Its first byte picks the kind of guide. Whatever is written must be safe for llguidance to compile."""
    kind = ["json", "structural_tag", "grammar", "tools"][sum(data[:1]) % 4]
    text = data[1:].decode(errors="replace")
    params = (
        GuidedDecodingParams(tool_choice={"required": True})
        if kind == "tools"
        else GuidedDecodingParams(**{kind: text})
    )
    with contextlib.suppress(ValueError, RecursionError):
        LLMatcher.validate_grammar(GrammarWriter({}, "hermes").write(params, f"[{text}]"))


_CHAT = {
    "messages": [
        {
            "role": "assistant",
            "content": [{"type": "text", "text": "a"}],
            "tool_calls": [{"function": {"arguments": "{}"}}],
        }
    ],
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "stop": ["a"],
    "seed": -1,
    "best_of": 2,
    "early_stopping": "never",
}


def _submission(number, **params):
    request = {"prompt_token_ids": {"ids": [1, 2]}, "sampling_params": {"max_tokens": 2, **params}}
    return {"request_id": number, "request": request | ({"postproc_params": {"name": "f"}} if number == 2 else {})}


_CONVERSATION = [
    RequestFrame(submissions=[_submission(1, return_generation_logits=True, n=2), _submission(2, logprobs=1)]),
    RequestFrame(submissions=[_submission(3, return_context_logits=True, stop_token_ids=[2])], last_request_id=5),
    RequestFrame(settled=[1], abandoned=[3], released=[0], acknowledged={0: 1}, probe=True),
]
# Each target, with inputs to start from.
TARGETS = {
    header: [text.encode() for text in GOOD_HEADERS],
    key_line: [key.to_line().encode() for key in (KEY, KEY.derive(["events", "stats"]))],
    frame: [GOOD_FRAME, GOOD_FRAME[:-32]],
    region: [Region(offset=mmap.PAGESIZE, rows=2, columns=8, dtype="float32").SerializeToString()],
    requests: [b"\xfe\xfe".join(each.SerializeToString() for each in _CONVERSATION)],
    records: ["\r\n".join(_ROWS).encode(), f"[{', '.join(_ROWS)}, -Infinity]".encode("utf-16")],
    dataset_row: [row.encode() for row in _ROWS],
    results: [b"".join(result_line(row, finish_reason="stop") for row in _JOB[1:]) + result_line(_JOB[0], error="")],
    gguf_header: [_gguf_file()],
    http_body: [json.dumps(_CHAT).encode()],
    config_file: [b"model: m\nkv_cache_config: {max_tokens: 5}\nlora_dir: {a: &x b, c: *x}\nenable_lora: no\n"],
    reply: [
        b'\x01<think>a</think> b <tool_call>{"name": "f", "arguments": {}}</tool_call>',
        b"\x02[TOOL_CALLS]f[ARGS]{}",
    ],
    image: [*_image_files(), b"data:image/gif;base64,R0lGODdh"],
    guide: [
        b'\x00{"type": "array", "items": {"enum": [1, "a"]}}',
        b'\x01{"triggers": ["<"], "structures": [{"begin": "<f", "schema": {}, "end": ">"}]}',
        b'\x02root ::= "a" [0-9]+',
        b'\x03{"function": {"name": "f", "parameters": {"required": ["a"]}}}',
    ],
}
