"""Queues, batches and runs the requests for one model version, within one CPU budget for all."""
