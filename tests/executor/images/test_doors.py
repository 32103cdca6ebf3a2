"""Every way in which an image reaches one worker, and what each refuses. They share that worker."""

import base64
import contextlib
import http.server
import json
import os
import threading
from functools import partial

import grpc
import numpy as np
import pytest
import torch
import zmq

from tailrace import LLM, BatchError, DisaggregatedParams, RequestError, SamplingParams, default_multimodal_input_loader
from tailrace.inputs import _sources, _writing
from tailrace_executor.images.processor import ImageProcessor
from tailrace_rpc.control import methods
from tailrace_rpc.datapath import client
from tailrace_rpc.internal.v1.frames_pb2 import Upload
from tailrace_rpc.limits import MAX_IMAGE_BYTES
from tailrace_rpc.queue_limits import is_queue_full
from tailrace_rpc.v1 import inference_pb2 as pb
from tailrace_tools.cli import main
from tests.executor.worker.telemetry import vllm_events
from tests.helpers import FOREVER, scripted_llm, wait_until
from tests.image_engine import SEEING, asking, data_url, seen
from tests.rpc.test_image_reading import claiming
from tests.tiny_models import VOCAB
from tests.tiny_processors import file_of, picture, save_tiny_processor
from tests.tools.http_api.servers import error_of, serving_http
from tests.tools.test_serve import grpcurl

pytestmark = pytest.mark.warm_start

ONE, ENDLESS = SamplingParams(max_tokens=1), SamplingParams(max_tokens=FOREVER, ignore_eos=True, detokenize=False)
PICTURE = picture()
FILE = file_of(PICTURE)
PIXEL_BYTES = 5 * 16 * 16 * (3 * 4 + 1)  # Of PICTURE, as five tiles with their masks.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny_processor("idefics3", folder := tmp_path_factory.mktemp("seeing"))
    (folder / "a.png").write_bytes(FILE)
    return folder


@pytest.fixture(scope="module")
def api(folder):
    flags = ["--max-pixel-bytes", 4 * PIXEL_BYTES, "--kv-events-endpoint", "tcp://127.0.0.1:0"]
    with serving_http("--model", folder, "--engine", SEEING, "--max-queued-tokens", 5 << 20, *flags) as api:
        yield api


@pytest.fixture(scope="module")
def local(api):
    with LLM.connect(api.server.address, transport="zmq") as llm:
        yield llm


@pytest.fixture(scope="module", params=["zmq", "grpc"])
def llm(request, api):
    with LLM.connect(api.server.address, transport=request.param) as llm:
        yield llm


@pytest.fixture(scope="module")
def website(folder):
    """It serves the model's folder, and lists the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", asked
        yield server
        server.shutdown()


@pytest.fixture
def got_picture(local, folder):
    """Whether the engine's last prompt had PICTURE, and no other image."""
    local.generate(prompt(FILE), ONE)
    (expected,) = seen(folder)[1]

    def check():
        images = seen(folder)[1]
        local.generate("nothing", ONE)
        return [image.digest for image in images] == [expected.digest]

    check()
    return check


def prompt(*images, **keys):
    return {"prompt": "<image>" * len(images) + "what?", "multi_modal_data": {"image": list(images)}, **keys}


def run(*arguments):
    main(list(map(str, arguments)), standalone_mode=False)


def test_every_form_of_an_image_is_the_same_image(llm, folder, website, got_picture, monkeypatch):
    array, path = np.asarray(PICTURE), folder / "a.png"
    tensor = torch.tensor(array).permute(2, 0, 1)
    forms = [PICTURE, PICTURE.convert("RGBA"), array, array / 255, tensor, tensor / 255, tensor[None], FILE, path]
    for form in [*forms, str(path), path.as_uri(), data_url(PICTURE), f"{website.url}/a.png"]:
        llm.generate({"prompt": "<image>", "multi_modal_data": {"image": form}}, ONE)
        assert got_picture(), form
    for part in ({"type": "image", "path": path}, {"type": "image_pil", "image_pil": PICTURE}):
        llm.chat([{"role": "user", "content": [part]}], ONE)
        assert got_picture(), part
    monkeypatch.setattr(_writing, "MAX_IMAGE_BYTES", 2000)  # Its pixels now go as a PNG file.
    llm.generate(prompt(PICTURE), ONE)
    assert got_picture()
    changed = PICTURE.copy()
    changed.putpixel((0, 0), (1, 2, 3))
    llm.generate(prompt(changed), ONE)
    assert not got_picture()


BAD_PROMPTS = [
    (prompt(FILE, FILE[:-300]), "image 1 is not valid: its file is truncated"),
    (prompt(claiming(9000, 9000)), "9000 by 9000 pixels; max_image_pixels"),
    (prompt(*[claiming(8192, 8192)] * 5), "together they may have 268435456"),
    (prompt(*[FILE] * 65), "65 images; max_images is 64"),
    (prompt(*[FILE] * 5), "max_pixel_bytes is"),
    (prompt(bytes(MAX_IMAGE_BYTES + 1)), "max_image_bytes is 67108864"),
    (prompt("/dev/zero"), "/dev/zero is too large"),
    (prompt("missing.png"), "cannot read missing.png: No such file"),
    (prompt("data:image/png,abc"), "must be a data: URL of the form"),
    (prompt(np.full((8, 8, 3), 255.0)), "floats from 0 to 1"),
    (prompt(torch.zeros(2, 9, 64)), r"its shape \(2, 9, 64\)"),
    (prompt(7), "not int"),
    (prompt(FILE) | {"prompt": "<image><image>"}, "1 images, and its prompt has 2 <image> placeholders"),
    (prompt(FILE) | {"prompt": "a"}, "1 images, and its prompt has 0"),
    ("<image>", "0 images, and its prompt has 1"),
    ({"prompt_token_ids": [5], "multi_modal_data": {"image": FILE}}, "do not combine with prompt_token_ids"),
    (prompt(multi_modal_data={"video": [FILE]}), "'video', which is not supported"),
    (prompt(multi_modal_data={"audio": [FILE]}), "'audio', which is not supported"),
    (prompt(FILE, multi_modal_uuids={"image": ["a"]}), "multi_modal_uuids is not supported"),
    (prompt(FILE, mm_processor_kwargs={"image_seq_len": 9}), "cannot have 'image_seq_len'.* do_image_splitting, size"),
    (prompt(FILE, mm_processor_kwargs={"do_image_splitting": "no"}), "must be true or false"),
    (prompt(FILE, mm_processor_kwargs={"size": {"height": 8}}), "must be an object with longest_edge"),
]


def test_a_chat_may_mention_the_placeholder_unless_it_has_images(llm):
    text = {"type": "text", "text": "What is <image>?"}
    assert llm.chat([{"role": "user", "content": [text]}], ONE).finished
    with pytest.raises(RequestError, match="a message's text must not have <image>"):
        llm.chat([{"role": "user", "content": [text, {"type": "image_pil", "image_pil": PICTURE}]}], ONE)


def test_a_bad_prompt_fails_alone_by_name(llm):
    with pytest.raises(BatchError) as caught:
        llm.generate([each for each, _ in BAD_PROMPTS] + [prompt(FILE)], ONE, use_tqdm=False)
    assert caught.value.results[-1].finished
    for row, (_, words) in enumerate(BAD_PROMPTS):
        with pytest.raises(RequestError, match=words):
            raise caught.value.errors[row]
    with pytest.raises(RequestError, match="images does not combine with disaggregated_params"):
        llm.generate(prompt(FILE), ONE, disaggregated_params=DisaggregatedParams(request_type="context_only"))
    for kind in ("video_url", "input_audio"):
        with pytest.raises(RequestError, match=f"'{kind}'; only text and image_url"):
            llm.chat([{"role": "user", "content": [{"type": kind}]}], ONE)


def test_truncation_moves_an_image_and_never_cuts_one(local, folder):
    inputs = prompt(FILE) | {"prompt": "abcdef<image>"}
    length = len(local.generate(inputs, ONE).prompt_token_ids)
    local.generate(inputs, SamplingParams(max_tokens=1, truncate_prompt_tokens=length - 4))
    tokens, (image,) = seen(folder)
    assert len(tokens) == length - 4 and image.positions == [at for at, each in enumerate(tokens) if each == VOCAB - 4]
    with pytest.raises(RequestError, match="truncate_prompt_tokens would cut"):
        local.generate(inputs, SamplingParams(max_tokens=1, truncate_prompt_tokens=3))


def test_a_url_that_fails_or_hangs(local, website, monkeypatch):
    with pytest.raises(RequestError, match=r"cannot read http://.*404"):
        local.generate(prompt(f"{website.url}/missing.png"), ONE)
    monkeypatch.setattr(_sources, "FETCH_SECONDS", 0.05)
    with http.server.HTTPServer(("127.0.0.1", 0), None) as deaf, pytest.raises(RequestError, match="timed out"):
        local.generate(prompt(f"http://127.0.0.1:{deaf.server_port}/a.png"), ONE)


def test_a_large_photo_travels_in_shared_memory_and_counts_as_queued_work(llm, api, monkeypatch):
    photo = FILE + bytes(12 << 20)
    frames, send = [], client.Sender.send
    monkeypatch.setattr(client.Sender, "send", lambda *args: frames.append(len(args[1])) or send(*args))
    first = llm.generate_async(prompt(photo), ENDLESS, streaming=True)
    next(first)
    with pytest.raises(RequestError, match="max_queued_tokens") as caught:
        llm.generate(prompt(photo), ONE)
    assert is_queue_full(caught.value) and max(frames, default=0) < 1000
    first.abort()
    first.result()
    pid = llm.info.pids[0]
    links = [each.path for each in os.scandir(f"/proc/{pid}/fd")]

    def arena_bytes():
        sizes = []
        for link in links:
            with contextlib.suppress(OSError):
                sizes += [512 * os.stat(link).st_blocks] * ("tailrace-arena" in os.readlink(link))
        return max(sizes)

    wait_until(lambda: arena_bytes() < 1 << 20)


def test_tokenize_keeps_to_the_limit_on_queued_work(local):
    photo = FILE + bytes(11 << 20)
    assert local.tokenize(asking(photo)) == local.tokenize(asking(photo))
    with pytest.raises(RequestError, match="max_queued_tokens"):
        local.tokenize(asking(photo, photo))


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda upload: [Upload(offset=0, size=upload.size)], "no upload of .* can be at 0"),
        (lambda upload: [Upload(offset=2**64 - 1, size=9)], "no upload of 9 bytes"),
        (lambda upload: [Upload(offset=upload.offset, size=2**32 - 1)], "max_image_bytes"),
        (lambda upload: [Upload(offset=upload.offset + (1 << 20), size=999)], "not a JPEG"),
        (lambda upload: [], "the queue is full: shared memory has no room"),
    ],
)
def test_a_wrong_upload_fails_its_request(local, monkeypatch, change, words):
    def upload_images(*arguments, original=client.upload_images):
        request, (upload,) = original(*arguments)
        return request, change(upload)

    monkeypatch.setattr(client, "upload_images", upload_images)
    with pytest.raises(RequestError, match=words):
        local.generate(prompt(FILE), ONE)
    assert local.generate("a", ONE).finished


def test_requests_wait_for_room_for_their_pixels_and_another_client_passes_them(local):
    def start(seed, **options):
        return local.generate_async(prompt(picture(seed)), ENDLESS, streaming=True, **options)

    holders = []
    for seed in range(3):  # Three quarters of the budget.
        next(holder := start(seed))
        holders.append(holder)
    waiting, aborted = start(3), start(4)
    next(other := start(5, tenant="other"))
    assert local.generate("text", ONE).finished
    aborted.abort()
    assert aborted.result().outputs[0].finish_reason == "cancelled" and not waiting.outputs[0].token_ids
    for each in (other, holders.pop()):
        each.abort()
    assert next(waiting).outputs[0].token_ids
    for each in (waiting, *holders):
        each.abort()
    assert len(local.generate([prompt(picture(seed)) for seed in range(12)], ONE, use_tqdm=False)) == 12


def test_a_repeated_image_is_processed_once_for_each_salt_while_there_is_room(tmp_path):
    processor = ImageProcessor(save_tiny_processor("idefics3", tmp_path), VOCAB - 4, 2 * PIXEL_BYTES)

    def process(seed, salt=""):
        return next(processor.process([pb.Image(file=b"")], [file_of(picture(seed))], {}, salt))

    first, salted = process(0), process(0, "salt")
    assert first.nbytes == PIXEL_BYTES and salted is not first and process(0) is first
    process(1)
    assert process(0) is first and process(0, "salt") is not salted


def test_an_engine_without_the_capability_refuses():
    with scripted_llm() as llm:
        with pytest.raises(RequestError, match="capability images") as caught:
            llm.generate(prompt(FILE), ONE)
        assert caught.value.code == grpc.StatusCode.FAILED_PRECONDITION
        with pytest.raises(RequestError, match="its engine lacks the capability images"):  # The worker's own check.
            list(llm._proxy.channel.stream(methods.GENERATE, pb.GenerateRequest(prompt="a", images=[{"file": FILE}])))


def test_grpcurl_sends_bytes_and_data_urls_and_nothing_is_fetched(api, website, got_picture):
    def generate(image, parts=({"image": True}, {"text": "what?"})):
        request = {"chat": {"messages": [{"role": "user", "parts": parts}]}, "images": [image]}
        return grpcurl(
            api.server.address, "tailrace.v1.Inference/Generate", "-d", json.dumps(request), scopes="generate"
        )[1]

    for image in ({"file": base64.b64encode(FILE).decode()}, {"data_url": data_url(PICTURE)}):
        assert not generate(image) and got_picture()
    assert "must be a data: URL" in generate({"data_url": f"{website.url}/grpc"}) and "/grpc" not in website.asked
    assert "not whole rows of 2 pixels" in generate({"rgb": "AAAA", "width": 2})
    assert "0 image parts" in generate({"data_url": data_url(PICTURE)}, [{"text": "<image>"}])


def test_http_takes_data_urls_and_opens_nothing(api, folder, website, got_picture):
    large = "data:image/png;base64," + base64.b64encode(FILE + bytes(12 << 20)).decode()
    reply = api.client.chat.completions.create(model=str(folder), messages=asking(large), max_tokens=1)
    assert got_picture()
    assert api.post("/tokenize", messages=asking(large)).json()["count"] == reply.usage.prompt_tokens
    post = partial(api.post, "/v1/chat/completions", max_tokens=1)
    whole = post(messages=asking(data_url(PICTURE)), mm_processor_kwargs={"do_image_splitting": False})
    assert whole.json()["usage"]["prompt_tokens"] < reply.usage.prompt_tokens

    path = str(folder / "a.png")
    for part, words in [
        ({"type": "image_url", "image_url": {"url": f"{website.url}/http"}}, "not a data: URL"),
        ({"type": "image_url", "image_url": path}, "not a data: URL"),
        ({"type": "image", "path": path}, "'image'; only text and image_url"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "'video_url'"),
        ({"type": "input_audio"}, "'input_audio'"),
        ({"type": "image_url", "image_url": {"url": data_url(PICTURE), "detail": "low"}}, "detail must be"),
        ({"type": "image_url", "image_url": {"url": data_url(PICTURE)[:-400]}}, "truncated"),
    ]:
        assert words in error_of(post(messages=[{"role": "user", "content": [part]}]), 400)["message"]
    assert "/http" not in website.asked
    assert "besides its images" in error_of(post(messages=asking(text="a" * (9 << 20))), 413)["message"]


def test_commands_take_images(api, folder, got_picture, tmp_path):
    connect, path, rows = ("--connect", api.server.address), str(folder / "a.png"), tmp_path / "rows.jsonl"
    run("generate", "what?", "--image", path, "--max-tokens", 1, *connect)
    assert got_picture()
    run(
        "generate",
        "<image>",
        "--raw",
        "--image",
        path,
        "--mm-processor-kwargs",
        '{"do_image_splitting": false}',
        *connect,
    )
    assert len(seen(folder)[1][0].positions) == 4
    for row in ({"messages": asking(path)}, {"prompt": "what?", "media_paths": [path]}):
        rows.write_text(json.dumps(row | {"output_tokens": 2}))
        run("generate", "--input", rows, *connect)
        assert got_picture()
    run("bench", "throughput", "--dataset", rows, "--modality", "image", *connect)
    assert got_picture()


def test_the_loader_pairs_prompts_with_media(folder):
    path = str(folder / "a.png")
    load = partial(default_multimodal_input_loader, tokenizer=None, model_dir=folder, model_type="", prompts=["a", "b"])
    text, both = load(modality="mixture_text_image", media=["", [path, path]], image_data_format="pil")
    assert text == {"prompt": "user:a;bot:"} and both["prompt"] == "user:<image><image>b;bot:"
    assert [image.tobytes() for image in both["multi_modal_data"]["image"]] == [PICTURE.tobytes()] * 2
    assert load(modality="image", prompts=["a"], media=path)[0]["prompt"] == "user:<image>a;bot:"
    with pytest.raises(ValueError, match="1 entries for 2 prompts"):
        load(modality="image", media=[path])
    with pytest.raises(ValueError, match="'video' is not supported"):
        load(modality="video", media=[path, path])


def test_kv_events_name_the_digest(local, folder):
    vllm = vllm_events.load()
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.subscribe(b"")
        subscriber.connect(local.info.kv_events_endpoint)
        wait_until(lambda: local.generate(prompt(FILE), ONE) and subscriber.poll(50))
        payload = subscriber.recv_multipart()[-1]
    digest = seen(folder)[1][0].digest.hex()
    batch = vllm.msgspec.msgpack.Decoder(vllm.KVEventBatch).decode(payload)
    assert batch.events[-1].extra_keys == [None, (digest,)] and vllm.msgspec.msgpack.encode(batch) == payload
    assert [block["image_digests"] for block in local.get_kv_cache_events()[-1]["data"]["blocks"]] == [[], [digest]]
