"""A tiny model that the benchmarks can read English with, and a GGUF file of it."""

import gguf
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def letter_model(tmp_path_factory):
    """A llama whose tokens are the ASCII characters."""
    folder = save_tiny_model("llama", tmp_path_factory.mktemp("letters"), intermediate_size=64)
    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture
def write_gguf(letter_model, tmp_path):
    """Writes the model's matrices as llama.cpp's converter would, each multiplied by `scale`."""

    def write(kind, scale=1):
        path, ggml_type = tmp_path / f"{kind}x{scale}.gguf", gguf.GGMLQuantizationType[kind]
        writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
        for name, weight in load_file(f"{letter_model}/model.safetensors").items():
            if "q_proj" in name or "k_proj" in name:  # The halves of each head, of 8 rows, are interleaved.
                weight = weight.reshape(-1, 2, 4, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            if weight.ndim == 2:
                rounded = gguf.quantize(scale * weight, ggml_type)
                writer.add_tensor(names.get_name(name, [".weight"]), rounded, raw_dtype=ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write
