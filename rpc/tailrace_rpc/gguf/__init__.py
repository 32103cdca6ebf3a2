"""The parts of reading a GGUF file that the SDK and the worker share, since each builds the file's tokenizer."""
