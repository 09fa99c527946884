"""What outlasts the JobManager's process: the journal, and blobs beside it."""
