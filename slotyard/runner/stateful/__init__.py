"""The operators of a streaming dataflow: its transforms, keyed state, timers and windows."""
