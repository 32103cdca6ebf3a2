"""The entry point of a tensor-parallel rank that rank 0 starts as a child process."""

from tailrace_executor.memory import lasting_objects
from tailrace_rpc.host.process import Parent


def main() -> None:
    parent = Parent()  # First, so that this process dies with rank 0 even during the slow imports.

    with lasting_objects():
        from tailrace_executor.engine.follower import follow
        from tailrace_executor.engine.parallel.ranks import join_parent
        from tailrace_rpc.internal.v1.processes_pb2 import RankLaunch

    message = RankLaunch.FromString(parent.message)
    parent.answer(b"ready")
    follow(message.config, join_parent(message))


if __name__ == "__main__":
    main()
