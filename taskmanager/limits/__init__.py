"""Holds each slot to its CPUs and memory, through cgroups or a watchdog."""
