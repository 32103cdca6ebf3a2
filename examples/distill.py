"""Saves a teacher's top-k logprobs for each line of a text file: python distill.py documents.txt out/"""

import sys
from pathlib import Path

from safetensors.torch import save_file

from tailrace import LLM, RequestError, SamplingParams

source, folder = Path(sys.argv[1]), Path(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm, source.open(encoding="utf-8-sig") as lines:
    documents = (line.rstrip("\n") for line in lines)
    for result in llm.generate_iter(documents, SamplingParams(max_tokens=1, prompt_logprobs=64)):
        if isinstance(result, RequestError):
            print(f"line {result.row + 1} is left out: {result}", file=sys.stderr)
            continue
        # Row i is the teacher's view of the token after position i. The last row is past the document's end.
        teacher = result.outputs[0].prompt_logprob_tensors
        tensors = {name: tensor[:-1] for name, tensor in teacher._asdict().items()}
        save_file(tensors, folder / f"{result.row:08}.safetensors")
        print(f"line {result.row + 1}: {list(tensors['top_logprobs'].shape)}")
