"""What reaches the engine is what each family's own processor gives for the whole prompt."""

import numpy as np
import pytest

from tailrace import LLM, RequestError, SamplingParams, default_multimodal_input_loader
from tests.image_engine import SEEING, asking, seen
from tests.tiny_models import VOCAB
from tests.tiny_processors import FAMILIES, picture, save_tiny_processor

pytestmark = pytest.mark.warm_start

ONE = SamplingParams(max_tokens=1)
# For each family: options that change its result, and the same as its processor takes them.
SMALLER = {"size": {"shortest_edge": 64, "longest_edge": 256}}
OPTIONS = {
    "idefics3": [{"do_image_splitting": False}] * 2,
    "gemma3": [{"do_pan_and_scan": True}] * 2,
    "mistral3": [{"size": {"longest_edge": 16}}] * 2,
    "qwen2_5_vl": [{"max_pixels": 32}, {"size": {"shortest_edge": 32, "longest_edge": 32}}],  # Below its least size.
    "qwen3_vl": [{"size": {"longest_edge": 256}}, SMALLER],
}


def check(folder, processor, text, images, add_special_tokens=True, **options):
    prompt, given = seen(folder)
    whole = processor(text=[text], images=images, add_special_tokens=add_special_tokens, **options)
    assert prompt == list(whole["input_ids"][0])
    positions = [position for position, token in enumerate(prompt) if token == VOCAB - 4]
    for image, ours in zip(images, given, strict=True):
        alone = processor(text=[processor.image_token], images=[image], return_tensors="np", **options)
        count = list(alone["input_ids"][0]).count(VOCAB - 4)
        assert count and ours.positions == positions[:count]
        del positions[:count]
        assert set(ours.inputs) == {name for name in alone if name.startswith(("pixel", "image"))}
        for name, array in ours.inputs.items():
            np.testing.assert_array_equal(array, alone[name])
    assert not positions
    return given


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_gets_the_processors_tokens_and_inputs(family, tmp_path):
    processor = save_tiny_processor(family, tmp_path)
    wide, tall, place = picture(1, 600, 280), picture(2, 20, 30), processor.image_token
    with LLM(tmp_path, engine=SEEING) as llm:
        for text, images in ((f"a{place}b", [wide]), (f"{place}{place} and?", [tall, wide])):
            result = llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, ONE)
            plain = check(tmp_path, processor, text, images)[-1]
            assert result.prompt_token_ids == seen(tmp_path)[0]

        chat = asking(wide, tall)
        template = processor.apply_chat_template(chat, add_generation_prompt=True)
        assert llm.chat(chat, ONE).prompt_token_ids == llm.tokenize(chat)
        check(tmp_path, processor, template, [wide, tall], add_special_tokens=False)

        loader = {"tokenizer": llm.tokenizer, "model_dir": tmp_path, "model_type": family, "modality": "image"}
        llm.generate(default_multimodal_input_loader(**loader, prompts=["what?"], media=[wide, tall]), ONE, False)
        check(tmp_path, processor, template, [wide, tall], add_special_tokens=False)

        inputs = {"prompt": place, "multi_modal_data": {"image": wide}}
        if family in OPTIONS:
            ours, theirs = OPTIONS[family]
            llm.generate(inputs | {"mm_processor_kwargs": ours}, ONE)
            (changed,) = check(tmp_path, processor, place, [wide], **theirs)
            assert changed.digest != plain.digest and len(changed.positions) != len(plain.positions)
        with pytest.raises(RequestError, match=r"size.* must be a whole number from 1 to|cannot have 'size'"):
            llm.generate(inputs | {"mm_processor_kwargs": {"size": {"longest_edge": 10**6}}}, ONE)


def test_text_works_without_the_processors_files(tmp_path):
    processor = save_tiny_processor("llava", tmp_path)
    (tmp_path / "processor_config.json").unlink()
    with LLM(tmp_path, engine=SEEING) as llm:
        result = llm.chat([{"role": "user", "content": "hi"}], ONE)
        assert result.prompt_token_ids == processor.tokenizer.encode("user:hi;bot:")
        with pytest.raises(RequestError, match="takes no images: cannot load the image processor"):
            llm.chat(asking(picture()), ONE)
