"""The same-host data path: signed zmq pipes, and the client's record of its requests."""
