"""The gRPC control plane: its methods, a channel that signs calls, and a server that checks them."""
