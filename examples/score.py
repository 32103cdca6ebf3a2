"""Picks the likeliest answer to a few-shot question. The choices compute their common prefix once."""

from tailrace import LLM, SamplingParams

SHOTS = {"Italy": "Rome", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Canada": "Ottawa"}
CHOICES = ["Lyon", "Paris", "Buenos Aires", "Saint Petersburg"]

context = "".join(f"Q: What is the capital of {country}?\nA: {city}\n\n" for country, city in SHOTS.items())
context += "Q: What is the capital of France?\nA:"

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    # The context's last position scores a choice's first token.
    start = len(llm.tokenizer.encode(context)) - 1
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, prompt_logits_start=start)
    results = llm.generate([f"{context} {choice}" for choice in CHOICES], params, use_tqdm=False)

scores = {}
for choice, result in zip(CHOICES, results, strict=True):
    # The last row scores the token that was generated, which is no part of the choice.
    scores[choice] = float(result.outputs[0].prompt_logprob_tensors.logprobs[:-1].sum())
    print(f"{scores[choice]:7.2f}  {choice} ({result.cached_tokens} tokens from the cache)")
print("Answer:", max(scores, key=scores.get))
