"""A long run, outside CI: `make soak`.

Eight client processes send requests of every kind to one worker with a tiny model and a small cache, abort some,
and are killed and replaced at random. For two stretches, noisy neighbours join them. It fails unless each request of
a surviving client ends exactly once and whole, sequences are preempted, memory and descriptors are flat after warm-up,
and every block and arena region comes back.
"""

import argparse
import asyncio
import contextlib
import os
import random
import select
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from statistics import median

import psutil

from tailrace import LLM, Monitor, PostprocParams, SamplingParams
from tailrace_tools.bench.serving import noisy_clients
from tests.helpers import GPT2, ROOT, idle_stats, wait_until
from tests.serving import serving, tiny_flags

CLIENTS, IN_FLIGHT, VOCAB = 8, 16, 160
# In percent of the run. Memory is compared outside these, from 20 to 40 and from 80 on.
NOISY_STRETCHES = [range(2, 15), range(42, 72)]


def aborted_backlog(llm):
    outputs = [llm.generate_async([5, 6], SamplingParams(max_tokens=None, ignore_eos=True)) for _ in range(3000)]
    time.sleep(2)
    for output in outputs:
        output.abort()
    assert {output.result(120).outputs[0].finish_reason for output in outputs} <= {"cancelled", "length"}


NOISES = [
    partial(noisy_clients.huge_prompt, size=500_000),
    partial(noisy_clients.huge_chat, size=10_000),
    partial(noisy_clients.huge_salt, size=3_000_000),
    aborted_backlog,
]


async def one_request(llm, pick, stems):
    prompt = pick.choice(stems) + pick.choices(range(VOCAB), k=pick.randint(1, 8))
    logits, custom = pick.random() < 0.3, PostprocParams("openai") if pick.random() < 0.1 else None
    params = SamplingParams(
        max_tokens=pick.randint(1, 8),
        n=2 if pick.random() < 0.1 else 1,
        temperature=pick.choice([None, None, 1.0]),
        stop=pick.choice([None, "a"]),
        logprobs=pick.choice([None, None, 2]),
        return_generation_logits=logits,
        return_context_logits=pick.random() < 0.05,
    )
    output = llm.generate_async(prompt, params, streaming=True, postproc_params=custom)
    if pick.random() < 0.2:
        asyncio.get_running_loop().call_later(pick.expovariate(10), output.abort)
    endings, texts = 0, [""] * params.n
    async with asyncio.timeout(120):
        async for step in output:
            endings += step.finished
            texts = [text + each.text_diff for text, each in zip(texts, step.outputs, strict=True)]
    assert endings == 1 and texts == [each.text for each in output.outputs]
    for each in output.outputs:
        assert each.finish_reason == "stop" or (
            each.length == params.max_tokens if each.finish_reason == "length" else output.aborted()
        )
        assert each.logprobs is None or len(each.logprobs) == each.length
        if logits and params.temperature is None:
            assert each.generation_logits.argmax(1).tolist() == each.token_ids


async def client(address, transport, seed):
    """Prints a dot for each request that ended well, until its standard input closes."""
    warnings.filterwarnings("ignore", "n=2 with greedy sampling")
    pick, closed = random.Random(seed), asyncio.Event()
    stems = [random.Random(number).choices(range(VOCAB), k=12) for number in range(40)]
    asyncio.get_running_loop().add_reader(0, lambda: (closed.set(), asyncio.get_running_loop().remove_reader(0)))

    async def lane():
        while not closed.is_set():
            await one_request(llm, pick, stems)
            os.write(1, b".")

    with LLM.connect(address, transport=transport) as llm:
        await asyncio.gather(*(lane() for _ in range(IN_FLIGHT)))
        assert not llm._proxy.ledger.requests and not llm._proxy.ledger.outputs


def footprint(process):
    family = [process, *process.children()]
    return sum(each.memory_info().rss for each in family) / 2**20, sum(each.num_fds() for each in family)


def drive(server, total):
    """Returns samples of the worker's footprint and of client 0's, which is never killed, and the number of kills."""
    pick, done, kills, samples = random.Random(0), 0, 0, []

    def start(slot):
        arguments = ["--client", server.address, "grpc" if slot % 4 == 3 else "zmq", str(pick.random())]
        return subprocess.Popen(
            [sys.executable, "-m", "tests.soak", *arguments], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def join_or_leave(percent):
        if any(percent == stretch.start for stretch in NOISY_STRETCHES):
            checks[:] = [noise.enter_context(noisy_clients.neighbour(each, server.address, None)) for each in NOISES]
        elif any(percent == stretch.stop for stretch in NOISY_STRETCHES):
            rounds.append([has_done_a_round() for has_done_a_round in checks])
            noise.close()  # They are killed, in whatever they are doing.

    noise, checks, rounds = contextlib.ExitStack(), [], []
    clients = [start(slot) for slot in range(CLIENTS)]
    try:
        while done < total:
            ready = select.select([each.stdout for each in clients], [], [], 150)[0]
            assert ready, "no request has ended for 150 s"
            for pipe in ready:
                done += len(dots := os.read(pipe.fileno(), 4096))
                assert dots, "a client failed"
            if done > len(samples) * total / 100:
                samples.append(
                    (*footprint(psutil.Process(server.process.pid)), *footprint(psutil.Process(clients[0].pid)))
                )
                join_or_leave(len(samples))
                if len(samples) % 5 == 0:
                    print(
                        f"{done:,} requests: worker {samples[-1][0]:.0f} MiB, {samples[-1][1]} descriptors", flush=True
                    )
                    slot, kills = pick.randrange(1, CLIENTS), kills + 1
                    clients[slot].kill(), clients[slot].communicate()
                    clients[slot] = start(slot)
        for each in clients:
            each.communicate(timeout=150)
            assert each.returncode == 0, "a client failed"
        assert all(rounds[-1]), "a neighbour was starved"
    finally:
        noise.close()
        for each in clients:
            each.kill()
    return samples, kills


def soak(total):
    from transformers import AutoTokenizer

    from tests.tiny_models import save_tiny_model

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_CONFIG_HOME=folder, OMP_NUM_THREADS="1")
        flags = [
            flag for flag in tiny_flags(save_tiny_model("llama", folder), blocks=160) if flag != "--skip-tokenizer-init"
        ]
        tokenizer = AutoTokenizer.from_pretrained(GPT2)
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}.a1b2"
        tokenizer.save_pretrained(f"{folder}/tokenizer")
        flags += ["--tokenizer", f"{folder}/tokenizer", "--max-batch-size", 64, "--num-postprocess-workers", 1]
        flags += ["--event-buffer-max-size", 1000, "--iter-stats-max-iterations", 200]  # Full early in the warm-up.
        flags += ["--post-processor", "openai=tailrace.postprocessors:openai_chat_chunks"]
        with serving(*flags) as server, Monitor(server.address) as monitor:
            began = time.monotonic()
            samples, kills = drive(server, total)
            cache = idle_stats(monitor)["kvCacheStats"]
            wait_until(lambda: not monitor.get_totals()["logitsBytes"])
            totals = monitor.get_totals()
    print(
        f"{total:,} requests in {time.monotonic() - began:.0f} s; {kills} clients killed; outputs {totals['finished']}"
    )
    print(f"{totals['preemptions']:,} preemptions; {cache['usedNumBlocks']} blocks and no arena region still held")
    assert cache["usedNumBlocks"] == 0 and not totals["finished"]["error"] and totals["preemptions"]
    for column, (name, slack) in enumerate(
        [("worker MiB", 24), ("worker descriptors", 16), ("client MiB", 8), ("client descriptors", 2)]
    ):
        early, late = (median(sample[column] for sample in part) for part in (samples[20:40], samples[-20:]))
        print(f"{name}: {early:.0f} after warm-up, {late:.0f} at the end")
        assert late - early <= slack, f"{name} grew"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--client", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    asyncio.run(client(*options.client)) if options.client else soak(options.requests)
