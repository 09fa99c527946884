"""Reads queues.yaml into the core's configuration, and says how two configurations differ."""
