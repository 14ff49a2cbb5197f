"""Runs a model in other processes, for engines that hold the GIL or can crash."""
