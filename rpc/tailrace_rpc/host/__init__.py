"""What Tailrace needs of the operating system: child processes, descriptors, addresses and clocks."""
