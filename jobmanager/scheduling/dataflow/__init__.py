"""Runs a dataflow: its regions in shared slots, its partitions, and its failover."""
