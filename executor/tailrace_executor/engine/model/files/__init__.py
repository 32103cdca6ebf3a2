"""A checkpoint's files: downloading them, listing their tensors, and matching those to the model's parameters."""
