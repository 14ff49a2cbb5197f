"""What the operating system gives: CPUs, memory and the load cache."""
