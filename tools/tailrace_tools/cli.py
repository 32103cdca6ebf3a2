"""The `tailrace` command."""

from typing import Any

import click

from tailrace import TailraceError
from tailrace_tools import admin, training
from tailrace_tools.bench.accuracy.command import accuracy
from tailrace_tools.bench.datapath.postprocess import postprocess
from tailrace_tools.bench.datapath.transfer import transfer
from tailrace_tools.bench.datapath.transport import transport
from tailrace_tools.bench.gpu.command import gpu
from tailrace_tools.bench.jobs.adapters import adapters
from tailrace_tools.bench.jobs.deterministic import deterministic
from tailrace_tools.bench.jobs.distill import distill
from tailrace_tools.bench.jobs.guided import guided
from tailrace_tools.bench.jobs.images import images
from tailrace_tools.bench.jobs.processors import processors
from tailrace_tools.bench.jobs.scoring import scoring
from tailrace_tools.bench.jobs.update import update
from tailrace_tools.bench.peers.compare import compare
from tailrace_tools.bench.serving.http import http_bench
from tailrace_tools.bench.serving.neighbours import neighbours
from tailrace_tools.bench.serving.routing import routing
from tailrace_tools.bench.serving.throughput import latency, throughput
from tailrace_tools.bench.serving.watchers import watchers
from tailrace_tools.bench.speculation.command import speculation
from tailrace_tools.chat import chat
from tailrace_tools.datasets.synthetic import dataset
from tailrace_tools.generate import generate
from tailrace_tools.http_api.command import http
from tailrace_tools.serve import serve
from tailrace_tools.sign import sign
from tailrace_tools.top import top


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Prints Tailrace's errors and OS errors without a traceback, since their messages name the cause."""
        try:
            return super().invoke(ctx)
        except TailraceError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:  # click exits quietly, as `| head` expects.
            raise
        except OSError as error:
            raise click.ClickException(str(error)) from error


_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 110,
    "token_normalize_func": lambda name: name.replace("_", "-"),  # TensorRT-LLM spells flags with underscores.
}


@click.group(cls=_Commands, context_settings=_SETTINGS)
@click.version_option(package_name="tailrace")
def main() -> None:
    """Runs language models in worker processes."""


@main.group()
@click.option("--model", "-m", help="The model for throughput or latency. It is accepted here as in trtllm-bench.")
@click.pass_context
def bench(context: click.Context, model: str | None) -> None:
    """Measure Tailrace."""
    if model and context.invoked_subcommand not in ("throughput", "latency"):
        raise click.UsageError("--model stands before the command only for throughput and latency")
    context.obj = model  # `throughput` and `latency` read it.


for command in (
    generate,
    chat,
    serve,
    http,
    top,
    admin.key,
    admin.token,
    sign,
    admin.init,
    admin.reset_cache,
    admin.shutdown,
    training.update_weights,
    training.pause,
    training.resume,
    training.sleep,
    training.wakeup,
):
    main.add_command(command)
for command in (
    throughput,
    latency,
    dataset,
    compare,
    accuracy,
    gpu,
    distill,
    scoring,
    adapters,
    guided,
    images,
    processors,
    speculation,
    deterministic,
    update,
):
    bench.add_command(command)
for command in (transport, transfer, postprocess, watchers, routing, neighbours, http_bench):
    bench.add_command(command)
