"""`generate_iter`."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace import EngineDeadError, RequestError, SamplingParams
from tests.engines import CRASH
from tests.helpers import FOREVER, idle_stats, scripted_llm, wait_until

pytestmark = pytest.mark.warm_start

ONE = SamplingParams(max_tokens=1)


class Counted:
    """Endless prompts."""

    read = 0

    def __iter__(self):
        for self.read in itertools.count(1):
            yield [self.read + 9]


def test_an_endless_input_is_read_only_a_little_ahead(echo):
    prompts = Counted()
    results = echo.generate_iter(prompts, ONE, max_in_flight=5)
    for row, result in enumerate(itertools.islice(results, 100)):
        assert (result.row, result.outputs[0].token_ids) == (row, [row + 10]) and prompts.read <= row + 5


def test_a_slow_row_holds_back_only_ordered_results(echo):
    def rows(**options):
        params = itertools.chain([SamplingParams(max_tokens=300)], itertools.repeat(ONE))
        return [result.row for result in echo.generate_iter([[5]] * 9, params, max_in_flight=3, **options)]

    unordered = rows(ordered=False)
    assert rows() == sorted(unordered) == list(range(9)) and unordered[-1] == 0


def test_errors_come_in_their_rows_places(echo):
    results = list(echo.generate_iter(iter([[5], [], 3.5, "text"]), ONE))
    assert [isinstance(each, RequestError) for each in results] == [False, True, True, False]
    assert [each.row for each in results] == [0, 1, 2, 3] and "empty" in str(results[1])


def test_conversations_may_be_mixed_with_prompts(echo):
    talk = [{"role": "user", "content": "Hi"}]
    rows = [talk, "text", tuple(talk), [5], [{"content": "no role"}], {"prompt": "text"}]
    results = list(echo.generate_iter(iter(rows), ONE))
    assert "a role and content" in str(results.pop(4))
    chat, text = echo.chat(talk, ONE).prompt_token_ids, echo.generate("text", ONE).prompt_token_ids
    assert [each.prompt_token_ids for each in results] == [chat, text, chat, [5], text]


def test_the_templates_arguments_apply_to_conversations(echo):
    talk = [{"role": "user", "content": "Hi"}]
    (bare,) = echo.generate_iter([talk], ONE, add_generation_prompt=False)
    assert bare.prompt_token_ids == echo.chat(talk, ONE, add_generation_prompt=False).prompt_token_ids
    assert bare.prompt_token_ids != echo.chat(talk, ONE).prompt_token_ids
    cut, plain = echo.generate_iter([talk, "text"], ONE, chat_template_kwargs={"value": object()})
    assert "not JSON serializable" in str(cut) and plain.finished


def test_rows_before_a_failing_input_are_not_lost(echo):
    def prompts():
        yield from [[5], [6]]
        raise OSError("the disk is gone")

    for inputs, params, error in [(prompts(), ONE, "the disk is gone"), (Counted(), [ONE, ONE], "has only 2 entries")]:
        results = echo.generate_iter(inputs, params)
        assert [next(results).row, next(results).row] == [0, 1]
        with pytest.raises((OSError, ValueError), match=error):
            next(results)


def test_results_flow_while_a_slow_input_trickles(echo):
    prompts = Counted()
    results = echo.generate_iter((time.sleep(0.1) or each for each in prompts), ONE, max_in_flight=1000)
    assert next(results).finished and prompts.read < 100


def test_closing_aborts_what_is_in_flight(echo):
    params = itertools.chain([ONE], itertools.repeat(SamplingParams(max_tokens=FOREVER)))
    results = echo.generate_iter(Counted(), params)
    assert next(results).finished
    results.close()
    assert idle_stats(echo)


def test_logits_narrow_the_window_and_a_dead_worker_raises():
    with scripted_llm(max_logits_bytes=10 * 4 * 49152) as llm:
        prompts, params = Counted(), SamplingParams(max_tokens=5, return_generation_logits=True)
        for row, _ in enumerate(itertools.islice(llm.generate_iter(prompts, params), 20)):
            assert prompts.read <= row + 2
        with pytest.raises(TypeError, match="not one prompt"):
            llm.generate_iter("text")
        with pytest.raises(EngineDeadError):
            list(llm.generate_iter([[CRASH]]))


def test_a_refused_first_row_is_sent_again_like_any_other():
    with ThreadPoolExecutor(1) as pool, scripted_llm(pace=0.02, max_queued_outputs=20) as llm:
        held = next(llm.generate_async([5], SamplingParams(max_tokens=FOREVER, n=17, temperature=1), streaming=True))
        # Only the second row fits beside `held`, and it runs until well after there is room for the first.
        params = [SamplingParams(max_tokens=1, n=5, temperature=1), SamplingParams(max_tokens=150)]
        results = pool.submit(llm.generate, [[6], [7]], params, use_tqdm=False)
        wait_until(lambda: llm.get_totals()["finished"]["error"])
        held.abort()
        assert [result.outputs[0].length for result in results.result()] == [1, 150]
