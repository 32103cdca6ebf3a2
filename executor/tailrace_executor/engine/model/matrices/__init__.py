"""Weight matrices at each precision: how they are held, how they are rounded, and the modules that use them."""
