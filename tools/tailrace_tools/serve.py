"""`tailrace serve`: runs a standalone worker in this process."""

import logging
import os
import re
import shlex
import shutil
import ssl
import sys
from pathlib import Path
from typing import Any

import click
import grpc
from cryptography import x509

from tailrace_executor.engine.parallel.launcher import Launch, find_launch
from tailrace_executor.worker.app import Worker
from tailrace_executor.worker.config import resolve_config
from tailrace_executor.worker.identity import Identity
from tailrace_executor.worker.lifecycle import shutdown_logger
from tailrace_rpc.auth.keys import KEY_FILE_VARIABLE, load_key
from tailrace_rpc.host.addresses import is_loopback
from tailrace_rpc.v1.control_pb2 import InitWorkerResponse, WorkerConfig
from tailrace_tools.options import (
    DEFAULT_ADDRESS,
    config_from_flags,
    keep_earlier_trace,
    key_file_flag,
    llm_arguments,
    worker_flags,
)

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _parse_address(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]*):([0-9]{1,5})", value)
    if not match or int(match[2]) > 65535 or match[1] == "unix":
        raise click.BadParameter(f"{value!r} is not HOST:PORT")
    return f"{match[1] or '0.0.0.0'}:{match[2]}"


@click.command()
@click.option("--model", help="A Hugging Face name or a folder. Without one, the worker waits for `tailrace init`.")
@click.option("--listen", default=DEFAULT_ADDRESS, show_default=True, metavar="HOST:PORT", callback=_parse_address)
@key_file_flag
@click.option("--tls-cert", type=_FILE, help="A PEM certificate chain, to serve TLS.")
@click.option("--tls-key", type=_FILE, help="The PEM private key of --tls-cert.")
@click.option("--trusted-network", is_flag=True, help="Allow plaintext on addresses other than loopback.")
@click.option(
    "--health-listen",
    metavar="HOST:PORT",
    callback=_parse_address,
    help="A second address that serves only health checks, in plaintext.",
)
@click.option(
    "--drain-timeout",
    type=click.FloatRange(0, 86400),
    default=25,
    show_default=True,
    help="Seconds that running requests get to finish after SIGTERM.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    help="Default: warning, and also the progress of a shutdown.",
)
@worker_flags
def serve(
    model: str | None,
    listen: str,
    key_file: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    trusted_network: bool,
    health_listen: str | None,
    drain_timeout: float,
    log_level: str | None,
    **flags: Any,
) -> None:
    """Run a worker that outlives its clients.

    SIGTERM or Ctrl-C lets running requests finish; a second signal stops the worker without waiting. Under
    torchrun, mpirun or srun, the ranks run one model with tensor parallelism, and rank 0 serves clients.
    """
    credentials = _credentials(tls_cert, tls_key)
    if not (credentials or trusted_network or is_loopback(listen.rpartition(":")[0])):
        raise click.UsageError(f"{listen} is not loopback: give --tls-cert and --tls-key, or --trusted-network")
    if model is None and llm_arguments(flags):
        raise click.UsageError("without --model, the model's options belong to `tailrace init`")
    config = None if model is None else config_from_flags(model, flags)
    launch = None if flags["tensor_parallel_size"] == 1 else find_launch()
    if launch:
        _join_launch(launch, config, trusted_network)
    key = load_key(key_file)
    key.check_for_worker()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("tailrace").setLevel((log_level or "warning").upper())
    shutdown_logger.setLevel((log_level or "info").upper())
    sys.path.append(os.getcwd())  # So that --engine and --post-processor can name modules in this folder.

    worker = Worker(Identity(key, trusted_network, launch), drain_timeout=drain_timeout)
    address = worker.listen(listen, credentials)
    click.echo(f"Listening on {address}")
    if health_listen:
        click.echo(f"Health probes on {worker.listen_for_probes(health_listen)}")
    grpcurl = _grpcurl_prefix(address, key_file or os.environ.get(KEY_FILE_VARIABLE), tls_cert)
    stage = ""

    def report(response: InitWorkerResponse) -> None:
        nonlocal stage
        if response.HasField("ready"):
            click.echo(f"Serving {model}. Try:\n  {grpcurl} tailrace.v1.Telemetry/FetchStats")
        elif response.HasField("failure"):
            logging.getLogger("tailrace").info("%s", response.failure.traceback)
            click.echo(f"Error: {response.failure.message}", err=True)
        elif stage != response.progress.stage:
            stage = response.progress.stage
            click.echo(f"Loading {model}: {stage}", err=True)

    if config:
        keep_earlier_trace(flags)
        worker.load(config, report)
    else:
        click.echo(f"Waiting for `tailrace init`. Try:\n  {grpcurl} tailrace.v1.Control/GetWorkerInfo")
    worker.run()


def _join_launch(launch: Launch, config: WorkerConfig | None, trusted_network: bool) -> None:
    """Checks the flags against the launcher's ranks. Rank 0 returns; the others run as followers until they exit."""
    if config is None:
        raise click.UsageError(f"the launcher started {launch.size} ranks, and each needs --model")
    if config.HasField("tensor_parallel_size") and config.tensor_parallel_size != launch.size:
        raise click.UsageError(f"--tp is {config.tensor_parallel_size}, but the launcher started {launch.size} ranks")
    if not (launch.on_loopback or trusted_network):
        raise click.UsageError(
            "the ranks would meet beyond loopback, with no key or encryption: give --trusted-network"
        )
    config.tensor_parallel_size = launch.size
    if launch.rank:
        from tailrace_executor.engine.follower import follow_launch

        follow_launch(resolve_config(config), launch)


def _credentials(cert: Path | None, key: Path | None) -> grpc.ServerCredentials | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise click.UsageError("--tls-cert and --tls-key go together")
    try:  # Check the files here: given a bad pair, gRPC would say only that it cannot bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise click.ClickException(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from None
    return grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])


def _grpcurl_prefix(address: str, key_file: str | None, cert: Path | None) -> str:
    """A grpcurl command for this worker, up to the method. It works for this user from any folder on this host."""
    program = os.path.abspath(sys.argv[0])
    if program.endswith(".py"):
        token = [sys.executable, "-m", "tailrace_tools", "token"]
    else:
        token = ["tailrace" if shutil.which("tailrace") == program else program, "token"]
    token += ["--key-file", os.path.abspath(os.path.expanduser(key_file))] if key_file else []
    security = ["-cacert", str(cert.absolute()), *_authority_flag(cert)] if cert else ["-plaintext"]
    target = re.sub(r"^(0\.0\.0\.0|\[::\]):", "localhost:", address)
    return f'grpcurl {shlex.join(security)} -H "authorization: $({shlex.join(token)})" {shlex.quote(target)}'


def _authority_flag(cert: Path) -> list[str]:
    """Tells grpcurl to expect the certificate's first DNS name, which need not be the address that we listen on."""
    for extension in x509.load_pem_x509_certificates(cert.read_bytes())[0].extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            for name in extension.value.get_values_for_type(x509.DNSName):
                return ["-authority", name.replace("*", "any")]
    return []
