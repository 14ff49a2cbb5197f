"""Text and image tasks: the steps before and after a model's `forward`, as its own files describe them."""
