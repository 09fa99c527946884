"""A dataflow's sources and sinks, as they run in slots."""
