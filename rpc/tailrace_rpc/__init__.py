"""What both sides of a process boundary share: stubs, keys, signing, gRPC set-up, zmq pipes, errors."""

VERSION = "0.1.0"
