"""Runs a streaming dataflow: rounds of tasks that start together, checkpoints, and rescaling."""
