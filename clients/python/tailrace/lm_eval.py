"""A model for lm-evaluation-harness, which `pip install 'tailrace[lm-eval]'` brings along.

Importing this module registers the model as `tailrace`. `python -m tailrace.lm_eval` runs the harness's command
line with the model registered.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from tqdm.auto import tqdm
from transformers import GenerationConfig

from tailrace import LLM, LoRARequest, RequestError, RequestOutput, SamplingParams
from tailrace_rpc.gguf.location import is_gguf

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: pip install 'tailrace[lm-eval]'", name=error.name) from None

__all__ = ["TailraceLM"]

_Score = tuple[float, bool]  # The log-likelihood, and whether greedy decoding gives the continuation.


class TailraceLM(TemplateLM):  # type: ignore[misc]
    """The harness's model interface, on an `LLM`.

    `pretrained` is a running `LLM`, or a model's name, in which case `options` go to the `LLM` constructor. `peft` is
    the path of a LoRA adapter.

    The worker batches by itself, so the harness's `batch_size` has no effect.
    """

    def __init__(
        self,
        pretrained: str | LLM,
        *,
        peft: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options = {name: value for name, value in options.items() if value is not None}
        # "cuda:0" is the harness's default. Like its `hf` back end, fall back to the CPU if there is no GPU.
        if options.get("device") == "cuda:0":
            options["device"] = "auto"
        if isinstance(pretrained, LLM) and options:
            raise ValueError(f"{', '.join(options)} cannot change an LLM that is running")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self.tokenizer = self.llm.tokenizer
        if self.tokenizer is None:
            raise ValueError("the harness needs a tokenizer, and skip_tokenizer_init is set")
        self.max_length = max_length or self.llm.info.limits["max_input_len"]
        self.max_gen_toks = max_gen_toks
        self._add_bos_token = add_bos_token
        self._prefix_token_id = self.tokenizer.bos_token_id if prefix_token_id is None else prefix_token_id
        self._adapter = LoRARequest("peft", 1, peft) if peft else None

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._prefix_token_id is None else int(self._prefix_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self.llm.info.tokenizer.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            has_prefix_token = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_prefix_token and self._add_bos_token is not False
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        request_of_window, windows = [], []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                request_of_window.append(number)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for number, (likelihood, _) in zip(
            request_of_window, self._loglikelihood_tokens(windows, disable_tqdm), strict=True
        ):
            totals[number] += likelihood
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        params = [self._sampling_params(request.args[1]) for request in requests]
        prompts = (self.tok_encode(request.args[0]) for request in requests)
        texts = [""] * len(requests)
        for row, result in self._run(prompts, params, disable_tqdm):
            texts[row] = result.outputs[0].text
            self.cache_hook.add_partial("generate_until", requests[row].args, texts[row])
        return texts

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[_Score]:
        """Scores each continuation from prompt logprobs, except for its last token, which is scored from logits.

        The last token is thus not in the prompt, so choices that differ only in that token share one request.
        """
        # For each prompt and continuation length, the indices of the harness's requests that it answers.
        groups: defaultdict[tuple[tuple[int, ...], int], list[int]] = defaultdict(list)
        for number, (_, context, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"a continuation must have from 1 to {self.max_length} tokens, not {len(continuation)}"
                )
            prompt = tuple((context + continuation)[-self.max_length - 1 : -1])
            groups[prompt, len(continuation)].append(number)
        keys = sorted(groups)  # Prompts that share a prefix then run together, while the prefix is cached.
        shared: dict[str, Any] = {"max_tokens": 1, "detokenize": False, "return_generation_logits": True}
        params = [SamplingParams(prompt_logprobs=0, prompt_logits_start=-count, **shared) for _, count in keys]
        scores = [(0.0, True)] * len(requests)
        for row, result in self._run((prompt for prompt, _ in keys), params, disable_tqdm):
            scored, logits = result.outputs[0].prompt_logprob_tensors, result.outputs[0].generation_logits
            assert scored and logits is not None
            # In numpy, since torch's threads here would spin against the worker's.
            logprobs, ranks, last_logits = scored.logprobs.numpy(), scored.ranks.numpy(), logits.numpy()[0]
            for number in groups[keys[row]]:
                cache_key, _, continuation = requests[number]
                # The last logprob is that of the greedy token. The gap in logits turns it into that of our token.
                gap = float(last_logits[continuation[-1]] - last_logits.max())
                is_greedy = bool((ranks == 1).all() and not gap)
                scores[number] = float(logprobs.sum(dtype=np.float64)) + gap, is_greedy
                if cache_key is not None:
                    self.cache_hook.add_partial("loglikelihood", cache_key, scores[number])
        return scores

    def _sampling_params(self, given: dict[str, Any]) -> SamplingParams:
        options = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        count, until = options.pop("max_gen_toks"), options.pop("until", None)
        if count >= self.max_length:
            raise ValueError(f"max_gen_toks is {count}, which leaves no room in max_length ({self.max_length})")
        do_sample = options.pop("do_sample")
        stop = [text for text in handle_stop_sequences(until, self.tokenizer.eos_token) if text]
        defaults = self._generation_config
        options.setdefault("repetition_penalty", defaults.repetition_penalty)
        if do_sample:
            options["temperature"] = options.get("temperature") or defaults.temperature or 1.0
            options.setdefault("top_k", defaults.top_k)
            options.setdefault("top_p", defaults.top_p)
        else:
            options["temperature"] = 0
        if "min_new_tokens" in options:
            options["min_tokens"] = options.pop("min_new_tokens")
        for name in ("num_beams", "num_return_sequences"):
            if options.get(name) == 1:
                del options[name]
        if unknown := sorted(options.keys() - SamplingParams.__dataclass_fields__.keys()):
            raise ValueError(f"the generation argument {unknown[0]}={options[unknown[0]]!r} is not supported")
        # Special tokens leave no text for a stop string to match, so stop on their ids.
        added = self.tokenizer.added_tokens_decoder
        special = [number for number, token in added.items() if token.special and token.content in stop]
        options.update(stop=stop, stop_token_ids=[self.eot_token_id, *special])
        return SamplingParams(max_tokens=count, truncate_prompt_tokens=self.max_length - count, **options)

    @cached_property
    def _generation_config(self) -> Any:
        """The model's default generation settings, which the `hf` back end applies too."""
        if is_gguf(self.llm.info.model):
            return GenerationConfig()
        try:
            return GenerationConfig.from_pretrained(self.llm.info.model, revision=self.llm.info.revision or None)
        except OSError:
            return GenerationConfig()

    def _run(
        self, prompts: Iterable[Any], params: list[SamplingParams], quiet: bool
    ) -> Iterator[tuple[int, RequestOutput]]:
        results = self.llm.generate_iter(prompts, params, ordered=False, lora_request=self._adapter)
        for result in tqdm(results, total=len(params), desc="Running requests", disable=quiet):
            if isinstance(result, RequestError):
                raise result
            assert result.row is not None
            yield result.row, result


register_model("tailrace")(TailraceLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
