"""The JobManager daemon. Internal: nothing here is a public API."""
