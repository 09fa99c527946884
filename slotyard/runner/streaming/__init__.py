"""Runs a streaming dataflow's subtasks: barriers, watermarks, checkpoints and commits."""
