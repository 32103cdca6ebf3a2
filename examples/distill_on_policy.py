"""Distills on policy: the student samples, the teacher scores those samples, and the student lowers its reverse KL."""

import argparse
import random

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from tailrace import LLM, SamplingParams

TASKS = ["Describe {}.", "Tell me a fact about {}.", "Why do people like {}?", "Write a line about {}."]
TOPICS = ["rivers", "bread", "trains", "owls", "chess", "rain", "maps", "tea", "bridges", "jazz", "bees", "snow"]
HELD_OUT_TOPICS = ["lakes", "cheese", "bicycles", "whales", "poetry", "candles"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--steps", type=int, default=15)
parser.add_argument("--learning-rate", type=float, default=3e-5)
args = parser.parse_args()


def chats(topics):
    system = {"role": "system", "content": "Be brief."}
    return [[system, {"role": "user", "content": task.format(topic)}] for topic in topics for task in TASKS]


def sample(prompts, seed):
    params = [SamplingParams(max_tokens=16, temperature=1.0, seed=seed + row) for row in range(len(prompts))]
    return sampler.chat(prompts, params, use_tqdm=False)


def reverse_kl(samples):
    """KL(student || teacher) over the whole vocabulary, averaged over the positions of the sampled tokens."""
    # Position p predicts token p + 1. So the rows start at the prompt's last token, and omit the last token sampled.
    rows = [each.prompt_token_ids + each.outputs[0].token_ids[:-1] for each in samples]
    starts = [len(each.prompt_token_ids) - 1 for each in samples]

    params = [
        SamplingParams(max_tokens=1, additional_model_outputs=["hidden_states"], prompt_logits_start=start)
        for start in starts
    ]
    scored = teacher.generate(rows, params, use_tqdm=False)
    states = torch.cat([each.outputs[0].additional_context_outputs["hidden_states"] for each in scored])
    teacher_logprobs = teacher_head(states.float()).log_softmax(-1)

    # No mask is needed, since no token attends to the padding on its right.
    padded = student.base_model(pad_sequence([torch.tensor(row) for row in rows], batch_first=True)).last_hidden_state
    states = torch.cat([each[start : len(row)] for each, start, row in zip(padded, starts, rows, strict=True)])
    logprobs = student.get_output_embeddings()(states).log_softmax(-1)
    return (logprobs.exp() * (logprobs - teacher_logprobs)).sum(-1).mean()


@torch.no_grad()
def report(when, samples):
    print(f"held-out KL {when}: {reverse_kl(samples):.3f}")


student = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32)
optimizer = torch.optim.Adam(student.parameters(), lr=args.learning_rate, fused=True)
# Of the teacher, the trainer keeps only the output head.
teacher_head = AutoModelForCausalLM.from_pretrained(args.teacher).get_output_embeddings().float().requires_grad_(False)

with LLM(args.student) as sampler, LLM(args.teacher) as teacher:
    held_out = sample(chats(HELD_OUT_TOPICS), seed=0)
    report("before", held_out)
    for step in range(1, args.steps + 1):
        loss = reverse_kl(sample(random.Random(step).sample(chats(TOPICS), 8), seed=1000 * step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        version = sampler.update_weights(student.named_parameters())
        print(f"step {step:2}: KL {loss.item():.3f}, weight version {version}")
    report("after, on the same samples", held_out)  # This one has no sampling noise in its difference from the first.
    report("after, on new samples", sample(chats(HELD_OUT_TOPICS), seed=0))
