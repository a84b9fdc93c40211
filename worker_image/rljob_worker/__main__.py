"""`python -m rljob_worker`: a trainer pod or a generation server, as its assignment says."""

import os
import signal
import sys

if __name__ == "__main__":
    # Held until the supervisor can take them. A container's first process would lose one that came before that.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    # The working directory holds the user's files, and one named like a library must not replace it.
    sys.path[:] = [entry for entry in sys.path if entry != os.getcwd()]

    from rljob_worker.machine import restart_without_small_block_caches

    restart_without_small_block_caches()

    from rljob_worker.supervisor.main import main

    sys.exit(main())
