"""Turns a step's chunks into the input of a route."""

from collections.abc import Collection, Iterator

from torch import Tensor

from tailrace_executor.engine.lora.adapters import Adapters
from tailrace_executor.engine.routes.step_input import AdapterRows, Span, StepInput
from tailrace_executor.engine.scheduling.block_pool import BlockPool
from tailrace_executor.engine.scheduling.sequence import Chunk


def pack(chunks: list[Chunk], pool: BlockPool, adapters: Adapters, previous_tokens: Tensor | None) -> StepInput:
    """Chunks with the same adapter must be adjacent."""
    tokens: list[int] = []
    spans: list[Span] = []
    logit_rows: list[int] = []
    adapter_rows: list[AdapterRows] = []
    for sequence, start, stop, logit_count in chunks:
        first_row, blocks = len(tokens), sequence.table.blocks
        tokens += sequence.tokens[start:stop]
        span = Span(start, stop, blocks)
        spans += _split_two_way(span, sequence.two_way) if sequence.two_way else [span]
        logit_rows += range(len(tokens) - logit_count, len(tokens) + len(sequence.draft))
        # Each drafted token has a span of its own. It then takes the kernels of decoding, and rounds as that does.
        for position, token in enumerate(sequence.draft, stop):
            tokens.append(token)
            spans.append(Span(position, position + 1, blocks))
        if sequence.table.adapter:
            weights = adapters.weights(sequence.request.id)
            if adapter_rows and adapter_rows[-1].weights is weights:  # Extend the previous chunk's range.
                first_row = adapter_rows.pop().start
            adapter_rows.append(AdapterRows(weights, first_row, len(tokens)))
    spans, *others = _in_pages(spans, pool) if pool.has_pages else [spans]
    return StepInput(tokens, spans, logit_rows, adapter_rows, previous_tokens=previous_tokens, other_spans=others)


def _in_pages(spans: list[Span], pool: BlockPool) -> list[list[Span]]:
    """The spans of each group of layers."""
    by_span = ([span._replace(blocks=pages) for pages in pool.pages(span.blocks)] for span in spans)
    return [list(group) for group in zip(*by_span, strict=True)]


def _split_two_way(chunk: Span, two_way: Collection[range]) -> Iterator[Span]:
    """Gives each range whose tokens see each other a span of its own."""
    for whole in two_way:
        if whole.start < chunk.stop and whole.stop > chunk.start:
            if whole.start > chunk.start:
                yield chunk._replace(stop=whole.start)
            yield chunk._replace(start=max(whole.start, chunk.start), stop=whole.stop, sees_until=whole.stop)
            chunk = chunk._replace(start=whole.stop)
    if chunk.start < chunk.stop:
        yield chunk
