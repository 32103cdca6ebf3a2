"""Reading and checking a Hugging Face checkpoint. All of the engine's use of transformers is here."""
