"""The entry point of a worker that an `LLM` starts. Its key comes through a socket, since others can read argv."""

from tailrace_rpc.host.process import Parent


def main() -> None:
    parent = Parent()  # First, so that this process dies with its parent even during the slow imports.

    from tailrace_executor.worker.app import Worker
    from tailrace_executor.worker.identity import Identity
    from tailrace_rpc.auth.keys import Key
    from tailrace_rpc.internal.v1.processes_pb2 import WorkerLaunch, WorkerListening

    # No gRPC keepalive: it would disconnect a caller that is paused in a debugger.
    worker = Worker(Identity(Key.from_line(WorkerLaunch.FromString(parent.message).key)), keepalive=False)
    parent.answer(WorkerListening(address=worker.listen("127.0.0.1:0")).SerializeToString())
    worker.run()


if __name__ == "__main__":
    main()
