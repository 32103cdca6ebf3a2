"""The README's code and the examples, run as users would run them."""

import itertools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tailrace import LLM, BatchError, SamplingParams
from tests.helpers import ROOT, running
from tests.serving import need_tool, serving, tailrace


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def example(name, *arguments):
    return [sys.executable, ROOT / "examples" / name, *arguments]


def test_the_readmes_python(tmp_path):
    (code,) = blocks("README.md", "python")
    assert re.search(
        r"Paris.*torch.Size\(\[8, 49152\]\)\n.{20}", run(sys.executable, "-c", code, cwd=tmp_path).stdout, re.DOTALL
    )


def test_the_readmes_commands_and_a_sidecar():
    serve, *others = blocks("README.md", "sh")[-1].splitlines()
    path = os.pathsep.join(
        [str(Path(each).parent) for each in (sys.executable, need_tool("grpcurl"))] + [os.environ["PATH"]]
    )
    with serving(*serve.partition("#")[0].split()[2:]) as server, LLM.connect(server.address) as llm:
        llm.generate(list(range(5, 75)))
        lines = [line.replace("127.0.0.1:50051", server.address) for line in others]
        stats, top = (run("bash", "-c", line, env=os.environ | {"PATH": path}).stdout for line in lines)
        assert '"promptTokens": "70"' in stats and "SmolLM2" in top
        with running(*example("follow_cache.py", server.address)) as sidecar:
            assert re.fullmatch(r"[23] blocks, (64|96) tokens\n", sidecar.stdout.readline())
            tailrace("reset-cache", server.address)
            assert sidecar.stdout.readline() == "0 blocks, 0 tokens\n"


def test_the_docs_engine_runs_and_what_it_ignores_is_an_error(tmp_path, monkeypatch):
    engine, use = blocks("docs/engines.md", "python")
    (tmp_path / "counting.py").write_text(engine)
    assert run(sys.executable, "-c", use, cwd=tmp_path).stdout == "[8, 9, 10]\n"
    monkeypatch.syspath_prepend(tmp_path)
    ignored = {"return_context_logits": True, "return_generation_logits": True, "logprobs": 0, "prompt_logprobs": 1}
    with LLM("none", engine="counting:CountingEngine", skip_tokenizer_init=True) as llm:
        for (option, value), count in itertools.product(ignored.items(), (1, 3)):
            params = [SamplingParams(max_tokens=count, n=2, **{option: value}), SamplingParams(max_tokens=2)]
            with pytest.raises(BatchError, match=f"row 0: this worker's engine ignores {option}$") as caught:
                llm.generate([[1], [4]], params, use_tqdm=False)
            assert caught.value.results[1].outputs[0].token_ids == [5, 6]


def test_distill(tmp_path):
    (tmp_path / "in.txt").write_text("The mill stood by the river.\n\nHi\n")
    assert (
        "line 2 is left out: the prompt is empty" in run(*example("distill.py", "in.txt", "out"), cwd=tmp_path).stderr
    )
    first, last = map(load_file, sorted((tmp_path / "out").iterdir()))
    assert first["top_logprobs"].shape == (6, 64) and last["token_ids"].shape == (0,)


def test_score():
    output = run(*example("score.py")).stdout
    assert output.endswith("Answer: Paris\n") and output.count("(0 tokens from the cache)") == 1


def test_stream_service():
    with running(*example("stream_service.py", "0")) as service:
        address = ("127.0.0.1", int(service.stdout.readline().split()[-1]))
        with socket.create_connection(address) as leaving:
            leaving.sendall(b"Tell me a long story.\n")
            assert leaving.recv(1)
        with socket.create_connection(address) as staying, staying.makefile() as reply:
            staying.sendall(b"What is the capital of France?\n")
            assert "Paris" in reply.read()


def test_split(tmp_path):
    tailrace("key", "new", "split.key", cwd=tmp_path)
    output = run(*example("split.py"), cwd=tmp_path).stdout
    assert "Paris" in output and "computed 0 of the prompt" in output


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("clients/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {path}#{anchor}"
