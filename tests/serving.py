"""Running `tailrace serve`, and the outside tools that talk to it."""

import contextlib
import datetime
import ipaddress
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.helpers import ROOT, TAILRACE, running, scripted


def need_tool(name):
    """The program's path. Without it a test skips, except in CI, where a skip would hide a gap."""
    path = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools"), os.environ["PATH"]]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def tailrace(*arguments, **options):
    return subprocess.run([TAILRACE, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options)


def scripted_flags(pace=0.0, load_seconds=0.0, tokenizer=None):
    """Flags for the engine that repeats its prompt. With no tokenizer it starts in under a second."""
    options = scripted(pace, load_seconds)
    text = ["--tokenizer", tokenizer] if tokenizer else ["--skip-tokenizer-init"]
    return ["--model", options["model"], "--engine", options["engine"], *text]


def tiny_flags(folder, blocks=24, tokens_per_block=4):
    """Flags for the torch engine on a tiny model, with a cache that evicts all the time."""
    cache = ["--kv-cache-max-tokens", blocks * tokens_per_block, "--tokens-per-block", tokens_per_block]
    return ["--model", folder, "--skip-tokenizer-init", *cache]


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    lines: list

    def read_until(self, start):
        while not (line := self.process.stdout.readline()).startswith(start):
            assert line, f"the server ended with status {self.process.wait()}"
            self.lines.append(line)
        self.lines.append(line)
        return line


@contextlib.contextmanager
def serving(*flags, listen="127.0.0.1:0", ready=True, prefix=()):
    """A worker on loopback. With `ready`, it has loaded its model, or waits for one."""
    command = [*prefix, TAILRACE, "serve", "--listen", listen, *map(str, flags)]
    with running(*command, cwd=ROOT) as process:
        server = Server(process, "", [])
        server.address = re.search(r"on (\S+)", server.read_until("Listening"))[1]
        if ready:
            server.read_until("  grpcurl")
        yield server


def health(address, service):
    with grpc.insecure_channel(address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=20)
    return answer.status == answer.SERVING


def self_signed(folder):
    """The files of a certificate for localhost and 127.0.0.1, and of its private key."""
    key, now, day = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    name = x509.Name.from_rfc4514_string("CN=worker")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    addresses = x509.SubjectAlternativeName(
        [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    )
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    return folder / "cert.pem", folder / "key.pem"
