"""The pod that turns RLJobs into pods, Services and storage."""
