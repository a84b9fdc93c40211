"""A job's output folder, on a volume or in object storage."""
