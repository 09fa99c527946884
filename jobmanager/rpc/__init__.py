"""The gRPC services: wire messages in, events out."""
