"""The `tailrace` command."""

from typing import Any

import click

from tailrace import TailraceError
from tailrace_tools.bench.transport import transport
from tailrace_tools.generate import generate


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Our own errors name their cause, and need no traceback."""
        try:
            return super().invoke(ctx)
        except TailraceError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tailrace")
def main() -> None:
    """Runs language models in worker processes."""


@main.group()
def bench() -> None:
    """Measure Tailrace."""


main.add_command(generate)
bench.add_command(transport)
