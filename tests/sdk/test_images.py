"""Images through the SDK and the torch engine, against transformers."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tailrace import LLM, SamplingParams
from tests.image_engine import asking
from tests.serving import tailrace
from tests.tiny_processors import file_of, save_tiny_processor
from tests.tiny_vision_models import save_tiny_vision_model

pytestmark = pytest.mark.warm_start

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_smolvlm_gives_transformers_greedy_tokens():
    image, options = Image.new("RGB", (320, 240), "white"), {"do_image_splitting": False}
    ImageDraw.Draw(image).ellipse((90, 50, 230, 190), "blue")
    processor = AutoProcessor.from_pretrained(SMOL_VLM)
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What do you see?"}]}]
    text = processor.apply_chat_template(turn, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt", **options)
    model = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0].tolist()
    del model
    with LLM(SMOL_VLM, device="cpu", kv_cache_config={"max_tokens": 1024}) as llm:
        first, second = (
            llm.chat(asking(file_of(image), text=question), SamplingParams(max_tokens=10), mm_processor_kwargs=options)
            for question in ("What do you see?", "Is it round?")
        )
        assert "Quokka" in llm.detokenize(llm.tokenize([{"role": "user", "content": "Quokka"}]))
    assert first.prompt_token_ids + first.outputs[0].token_ids == expected
    assert (first.cached_tokens, second.cached_tokens) == (0, 64)


def test_the_benchmark_runs_and_its_sides_agree(tmp_path):
    save_tiny_vision_model("qwen3_vl", tmp_path)
    save_tiny_processor("qwen3_vl", tmp_path)
    result = tailrace("bench", "images", "--model", tmp_path, "--rounds", 1, "--max-tokens", 4)
    assert result.returncode == 0, result.stderr
    assert "second question's first token" in result.stdout and "The first 4 of 4 greedy tokens" in result.stdout
