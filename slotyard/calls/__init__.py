"""The client's side of an Executor. Internal, apart from the Executor itself."""
