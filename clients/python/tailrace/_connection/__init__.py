"""Starting or reaching a worker, and carrying requests to it over zmq or gRPC."""
