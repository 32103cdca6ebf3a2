"""The entry point of a postprocess worker."""

from tailrace_rpc.host.process import Parent

if __name__ == "__main__":
    parent = Parent()  # First, so that this process dies with the worker even during the imports.

    from tailrace_executor.postproc.service import serve

    serve(parent)
