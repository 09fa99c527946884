"""Decides what runs in the slots that each job holds. Pure: events and the time in, instructions out."""
