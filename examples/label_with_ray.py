"""Labels each line of a file with Ray Data, one worker for each actor: python label_with_ray.py reviews.txt out/"""

import argparse
import os
from pathlib import Path
from unittest import mock

# Ray reads these as it is imported. The first keeps it on loopback, on Linux too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

from tailrace import LLM, GuidedDecodingParams, KvCacheConfig, RequestError, SamplingParams

QUESTION = "Review: {}\nIs this review positive or negative? Answer in one word."
LABELS = ["Positive", "Negative"]


class Labeller:
    """Ray makes one in each actor. The worker stops when the actor's process ends, even if that is killed."""

    def __init__(self, model):
        # By default, each worker's cache could grow to a quarter of the machine's free memory.
        self.llm = LLM(model, kv_cache_config=KvCacheConfig(max_tokens=8192))

    def __call__(self, batch):
        chats = ([{"role": "user", "content": QUESTION.format(text)}] for text in batch["text"])
        params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=LABELS))
        results = list(self.llm.generate_iter(chats, params))
        # A row that fails, such as one too long for the model, gets an error in place of a label.
        labels = ["" if isinstance(each, RequestError) else each.outputs[0].text for each in results]
        errors = [str(each) if isinstance(each, RequestError) else "" for each in results]
        return {**batch, "model_label": labels, "error": errors}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--actors", type=int, default=2)
args = parser.parse_args()

# Even with the dashboard and usage stats off, Ray starts a dashboard process that asks the clouds' metadata addresses
# where it is running. No setting prevents that, and Ray Data does not need the process.
with mock.patch("ray._private.node.Node.start_api_server"):
    # An actor's worker gets as many threads as the actor has CPUs. The extra CPU is for reading and writing.
    threads = max(len(os.sched_getaffinity(0)) // args.actors, 1)
    ray.init(address="local", include_dashboard=False, num_cpus=args.actors * threads + 1)

reviews = ray.data.read_text(str(args.source.resolve()), encoding="utf-8-sig").repartition(4 * args.actors)
labelled = reviews.map_batches(
    Labeller,
    fn_constructor_args=[args.model],
    compute=ray.data.ActorPoolStrategy(size=args.actors),
    num_cpus=threads,
    batch_size=64,
)
labelled.write_json(str(args.folder.resolve()))
print(f"The model-labelled reviews are in {args.folder}")
