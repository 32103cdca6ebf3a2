"""How far a precision moves a model's predictions from float32's."""
