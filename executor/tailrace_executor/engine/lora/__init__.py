"""LoRA adapters: reading their files, and keeping those in use loaded."""
