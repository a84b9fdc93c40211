"""The first process of a worker: it starts the ranks, answers for them over HTTP, and says how they ended."""
