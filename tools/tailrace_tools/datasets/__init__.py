"""Reading and making files of requests."""
