"""The worker side. Public here are `engine`, the seam for other engines, and `transfer.DataPlane`."""
