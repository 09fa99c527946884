"""The TaskManager daemon. Internal: nothing here is a public API."""
