"""An input that went to the wrong method gets an error that says what to call."""

import re

import numpy as np
import pytest

from tailrace import BatchError, RequestError

pytestmark = pytest.mark.warm_start

MESSAGE = {"role": "user", "content": "Hi"}
TALK = [MESSAGE, {"role": "assistant", "content": "Hello"}]


def test_the_error_names_the_method_that_takes_such_an_input(echo):
    for method, inputs, kind, advice in [
        (echo.generate_async, ["a", "b"], RequestError, "call generate(prompts)"),
        (echo.generate_async, [[5], [6]], RequestError, "call generate(prompts)"),
        (echo.generate_async, np.ones((2, 3), int), RequestError, "call generate(prompts)"),
        (echo.generate_async, [np.ones(3, int)], RequestError, "call generate(prompts)"),
        (echo.generate_async, [{"prompt": "a"}], RequestError, "call generate(prompts)"),
        (echo.generate_async, TALK, RequestError, "chat_async(conversation)"),
        (echo.generate_async, [TALK, TALK], RequestError, "call chat(conversations)"),
        (echo.generate, TALK, BatchError, "call chat(conversation)"),
        (echo.generate, [TALK, TALK], BatchError, "call chat(conversation)"),
        (echo.generate, MESSAGE, RequestError, "call chat(conversation)"),
        (echo.generate, {"messages": TALK}, RequestError, "call chat(conversation)"),
        (echo.generate, {"prompt": TALK}, RequestError, "call chat(conversation)"),
        (echo.generate, {"prompt": ["a", "b"]}, RequestError, "call generate(prompts)"),
        (echo.generate, {"prompt_token_ids": [[5], [6]]}, RequestError, "call generate(prompts)"),
        (echo.generate, {"prompt": [5, 6]}, RequestError, '{"prompt_token_ids": ids}'),
        (echo.chat, "text", RequestError, "call generate(text)"),
        (echo.chat, ["a", "b"], RequestError, "call generate(prompts)"),
        (echo.chat, [5, 6], RequestError, "call generate(prompt)"),
        (echo.chat, [[5], [6]], BatchError, "call generate(prompt)"),
        (echo.chat, {"prompt": "a"}, RequestError, "call generate(prompt)"),
        (echo.chat, MESSAGE, RequestError, "call chat([message])"),
        (echo.chat, {"messages": TALK}, RequestError, 'call chat(row["messages"])'),
        (echo.chat_async, "text", RequestError, "generate_async(text)"),
        (echo.chat_async, [TALK, TALK], RequestError, "call chat(conversations)"),
        (echo.generate_iter, "text", TypeError, "call generate(prompt)"),
    ]:
        with pytest.raises(kind, match=re.escape(advice)) as caught:
            method(inputs)
        assert type(caught.value) is kind


def test_generate_iter_yields_the_advice_in_each_rows_place(echo):
    for inputs, advice in [(TALK, "generate_iter([conversation])"), ([5, 6], "call generate(ids)")]:
        errors = list(echo.generate_iter(inputs))
        assert [(type(each), advice in str(each)) for each in errors] == [(RequestError, True)] * 2
