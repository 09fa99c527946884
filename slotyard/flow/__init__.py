"""The dataflow API, and its translation into a job graph."""
