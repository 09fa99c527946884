"""A dataflow's operators, as they run in slots."""
