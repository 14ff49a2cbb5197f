"""ExecuTorch's .pte programs."""
