"""What the engine loop keeps between steps: the attached clients, their requests, and their unsent results."""
