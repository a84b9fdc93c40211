"""Builds the Kubernetes objects of a job. Nothing here talks to the API server."""
