"""Writes a random mixture of experts with a billion parameters, for `tailrace bench compare --model FOLDER`.

Run it as `python -m tailrace_tools.bench.random_mixture FOLDER`.
"""

from pathlib import Path

import click
import torch
from transformers import AutoConfig, AutoTokenizer

from tailrace_tools.bench.gpu.random_model import write_random_model
from tailrace_tools.options import DEFAULT_MODEL

# Qwen3-30B-A3B at half its width, with half its experts and a quarter of its layers.
_SIZES = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 384,
    "norm_topk_prob": True,
    "max_position_embeddings": 4096,
}


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Write a random qwen3_moe in bfloat16 to FOLDER, with the tokenizer of the default model. It takes 2 GB."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model("qwen3_moe", dtype=torch.bfloat16, vocab_size=len(tokenizer), **_SIZES)
    torch.manual_seed(0)
    # With a smaller embedding, attention would make all tokens alike, and they would go to the same few experts.
    write_random_model(folder, config, torch.device("cpu"), embedding_std=1.0)


if __name__ == "__main__":
    main()
