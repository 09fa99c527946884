"""Moves a dataflow's bytes between subtasks: through files, and through the node's TaskManager."""
