"""What a job is in a cluster: its names, its objects, how its pods are doing, its history and its summary."""
