"""Steps and their wiring: the one mechanism behind tasks, handlers and pipelines."""
