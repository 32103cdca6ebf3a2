"""A worker owned by an `LLM`. Its key comes through the start-up socket, never through argv."""

from tailrace_rpc.host.process import Parent


def main() -> None:
    parent = Parent()  # Before the slow imports, so that the worker is never without an owner.

    from tailrace_executor.worker.app import Worker
    from tailrace_executor.worker.identity import Site
    from tailrace_rpc.auth.keys import Key
    from tailrace_rpc.internal.v1.processes_pb2 import WorkerLaunch, WorkerListening

    # No keepalive: an owner that is paused in a debugger must find its worker there afterwards.
    worker = Worker(Site(Key.from_line(WorkerLaunch.FromString(parent.message).key)), keepalive=False)
    parent.answer(WorkerListening(address=worker.listen("127.0.0.1:0")).SerializeToString())
    worker.run()


if __name__ == "__main__":
    main()
