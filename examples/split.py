"""Computes a prompt on one worker, and its continuation on another."""

from tailrace import LLM, DisaggregatedParams, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "split.key"  # Make it with `tailrace key new split.key`. Both workers need the same.

messages, params = [{"role": "user", "content": "What is the capital of France?"}], SamplingParams(max_tokens=16)

with LLM(MODEL, key_file=KEY) as context, LLM(MODEL, key_file=KEY) as generation:
    first = context.chat(messages, params, disaggregated_params=DisaggregatedParams(request_type="context_only"))
    split = first.outputs[0].disaggregated_params
    split.request_type = "generation_only"
    print(generation.chat(messages, params, disaggregated_params=split).outputs[0].text)

    computed = sum(step["inflightBatchingStats"]["numCtxTokens"] for step in generation.get_stats())
    received = generation.get_totals()["kvTransferBytes"]
    print(f"The second worker got {received} bytes, and computed {computed} of the prompt.")
