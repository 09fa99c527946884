"""The Python that runs inside a slot. Internal. It imports no gRPC, so that it starts quickly."""
