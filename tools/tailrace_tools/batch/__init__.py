"""Batch jobs: `tailrace generate --input`."""
