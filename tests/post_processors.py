"""Post-processors for tests. Workers import this module by name."""

import asyncio
import os
import sys
import time

POST_PROCESSORS = {
    "openai": "tailrace.postprocessors:openai_chat_chunks",
    **{name: f"{__name__}:{name}" for name in ("show", "give", "whoami", "misbehave", "spell")},
}


def show(output, tokenizer, args, state):
    return {
        "index": output.index,
        "text": output.text,
        "diff": output.text_diff,
        "last": tokenizer.decode(output.token_ids_diff),
        "tokens": len(output.token_ids),
        "logprobs": len(output.logprobs),
        "end": [output.finish_reason, output.stop_reason],
        "state": [state.first_call, state.prompt_length],
        "args": args,
    }


def give(output, tokenizer, args, state):
    return {
        "bytes": b"\xff\x00",
        "text": "é",
        "empty": "",
        "none": None,
        "set": {1},
        "big": bytes(1 << 20),
        "large": bytes(900_000),
    }[args]


def spell(output, tokenizer, args, state):
    return [position[token].decoded_token for token, position in zip(output.token_ids, output.logprobs, strict=True)]


def whoami(output, tokenizer, args, state):
    return {"pid": os.getpid(), "torch": "torch" in sys.modules}


def misbehave(output, tokenizer, args, state):
    if len(output.token_ids) == 3:
        if args == "hang":
            time.sleep(3600)
        if args == "exit":
            sys.exit(3)
        if args == "cancel":
            raise asyncio.CancelledError
        raise KeyError("no such luck")
    return "fine"
