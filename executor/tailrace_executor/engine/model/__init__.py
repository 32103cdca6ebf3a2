"""Reading and checking a Hugging Face checkpoint or a GGUF file. All of the engine's use of transformers is here."""
