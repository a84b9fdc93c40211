"""Kubernetes through its official client: requests, watches, exec and the Lease. Objects are plain dicts."""
