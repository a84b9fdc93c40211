"""The session, its loop, and the parts that the loop runs."""
