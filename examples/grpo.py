"""Teaches a model to write digits. TRL's GRPOTrainer trains all its weights, and Tailrace makes the rollouts."""

import argparse
import os
import statistics
import tempfile
import time

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each run.

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from tailrace import LLM, SamplingParams

SUBJECTS = ["My cat", "A tall man", "Our town", "This old mill", "That band", "His boat", "Your aunt", "A small bird"]
PROMPTS = [f"{subject} {verb}" for subject in SUBJECTS for verb in ("is", "has", "needs", "costs")]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=15)
parser.add_argument("--learning-rate", type=float, default=5e-5)
parser.add_argument("--compare-every", type=int, default=5, help="steps between comparisons with TRL's own generation")
args = parser.parse_args()
seconds = {"weight sync": [], "Tailrace's rollout": [], "TRL's generation": []}
gaps = []


def reward(completions, trainer_state, **_):
    """The share of each completion's characters that are digits."""
    shares = [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]
    print(f"step {trainer_state.global_step + 1:2}: reward {statistics.fmean(shares):.2f}  {completions[0]!r}")
    return shares


def rollout(prompts, trainer):
    config = trainer.args
    # TRL divides its logits by the temperature, so it needs the logprobs of what was sampled from, not the raw ones.
    params = SamplingParams(
        n=config.num_generations,
        max_tokens=config.max_completion_length,
        temperature=config.temperature,
        logprobs=0,
        logprobs_mode="processed",
        seed=config.seed + trainer.state.global_step,
        detokenize=False,
    )
    start = time.perf_counter()
    llm.update_weights(trainer.model.named_parameters())
    synced = time.perf_counter()
    # TRL repeats each prompt n times in a row. One request for all n computes the prompt once.
    results = llm.generate(prompts[:: params.n], params, use_tqdm=False)
    batch = {
        "prompt_ids": [result.prompt_token_ids for result in results for _ in result.outputs],
        "completion_ids": [output.token_ids for result in results for output in result.outputs],
        "logprobs": [output.logprob_tensors.logprobs.tolist() for result in results for output in result.outputs],
    }
    if (trainer.state.global_step + 1) % args.compare_every == 0:
        seconds["weight sync"].append(synced - start)
        seconds["Tailrace's rollout"].append(time.perf_counter() - synced)
        seconds["TRL's generation"].append(time_own_generation(prompts, trainer))
        gaps.append(logprob_gap(trainer, **batch))
    return batch


@torch.no_grad()
def time_own_generation(prompts, trainer):
    """This is the call that the trainer makes when it has no rollout_func."""
    start = time.perf_counter()
    inputs = trainer.processing_class(prompts, padding=True, padding_side="left", return_tensors="pt")
    trainer.model.generate(**inputs.to(trainer.model.device), generation_config=trainer.generation_config)
    return time.perf_counter() - start


@torch.no_grad()
def logprob_gap(trainer, prompt_ids, completion_ids, logprobs):
    """The largest difference from the logprobs in TRL's loss, which come from the head that it adds to the model."""
    rows = [prompt + completion for prompt, completion in zip(prompt_ids, completion_ids, strict=True)]
    inputs = trainer.processing_class.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
    theirs = trainer.model(**inputs.to(trainer.model.device), labels=inputs["input_ids"], fused_lm_head=True).log_probs
    return max(
        float((row[len(prompt) - 1 :][: len(ours)].cpu() - torch.tensor(ours)).abs().max())
        for row, prompt, ours in zip(theirs, prompt_ids, logprobs, strict=True)
    )


with LLM(args.model, dtype="float32") as llm, tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        output_dir=folder,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=16,
        temperature=0.8,
        # TRL's defaults of bfloat16 and checkpointing are slow on a CPU, and the Trainer turns the KV cache off.
        bf16=False,
        gradient_checkpointing=False,
        use_cache=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    trainer = GRPOTrainer(args.model, reward, args=config, train_dataset=dataset, rollout_func=rollout)
    trainer.remove_callback(PrinterCallback)
    trainer.train()

if gaps:
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.3f} s (median of {len(times)})")
    print(f"largest logprob gap: {max(gaps):.1e}")
