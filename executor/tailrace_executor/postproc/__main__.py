"""A postprocess worker. It dies with the worker that started it."""

from tailrace_rpc.host.process import Parent

if __name__ == "__main__":
    parent = Parent()  # Before the slower imports.

    from tailrace_executor.postproc.service import serve

    serve(parent)
