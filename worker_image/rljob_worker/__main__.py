"""`python -m rljob_worker`: a trainer pod or a generation server, as its assignment says."""

import json
import os
import signal
import sys

if __name__ == "__main__":
    # Held until the supervisor can take them. A container's first process would lose one that came before that.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    # The working directory holds the user's files, and one named like a library must not replace it.
    sys.path[:] = [entry for entry in sys.path if entry != os.getcwd()]

    from rljob_api.protocol import ASSIGNMENT_VARIABLE
    from rljob_worker.runtime.machine import restart_without_small_block_caches

    # A GPU's tensors are not glibc's, and launching kernels is faster with those caches.
    if json.loads(os.environ.get(ASSIGNMENT_VARIABLE, "{}")).get("accelerator") != "cuda":
        restart_without_small_block_caches()

    from rljob_worker.supervisor.main import main

    sys.exit(main())
