"""The worker side. Public here is the `Engine` seam, in `tailrace_executor.engine`."""
