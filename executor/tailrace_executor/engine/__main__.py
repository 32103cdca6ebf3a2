"""A rank that rank 0 has started."""

from tailrace_executor.memory import lasting_objects
from tailrace_rpc.host.process import Parent


def main() -> None:
    parent = Parent()  # Before the slow imports, so that the rank is never without an owner.

    with lasting_objects():
        from tailrace_executor.engine.follower import follow
        from tailrace_executor.engine.parallel.ranks import join_parent
        from tailrace_rpc.internal.v1.processes_pb2 import RankLaunch

    message = RankLaunch.FromString(parent.message)
    parent.answer(b"ready")
    follow(message.config, join_parent(message))


if __name__ == "__main__":
    main()
