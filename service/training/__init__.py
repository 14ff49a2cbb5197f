"""Training jobs, and the worker process that runs one."""
