import os

from hypothesis import settings

# Tests fork ranks from this process, which is only safe while it has no thread pools.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.cluster.fixtures"]
