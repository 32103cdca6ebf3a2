"""A streaming asyncio service: each connection sends one line, and gets the reply as it is made.

python stream_service.py 8000, and then: echo "Why is the sky blue?" | nc 127.0.0.1 8000
"""

import asyncio
import contextlib
import sys

from tailrace import LLM, RequestError, SamplingParams


async def serve(llm: LLM, port: int) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            messages = [{"role": "user", "content": (await reader.readline()).decode(errors="replace").strip()}]
            result = llm.chat_async(messages, SamplingParams(max_tokens=128), streaming=True)
            try:
                async for step in result:
                    writer.write(step.outputs[0].text_diff.encode())
                    await writer.drain()
            except RequestError as error:
                writer.write(f"Error: {error}".encode())
            finally:
                result.abort()  # A client that has left costs no more tokens.
            writer.write(b"\n")

    async with await asyncio.start_server(answer, "127.0.0.1", port) as server:
        print("Listening on port", server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()


with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm, contextlib.suppress(KeyboardInterrupt):
    asyncio.run(serve(llm, int(sys.argv[1]) if sys.argv[1:] else 8000))
