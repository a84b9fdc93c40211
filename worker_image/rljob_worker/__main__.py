"""`python -m rljob_worker`: a trainer pod or a generation server, as its assignment says."""

import os
import sys

if __name__ == "__main__":
    # The working directory holds the user's files, and one named like a library must not replace it.
    sys.path[:] = [entry for entry in sys.path if entry != os.getcwd()]

    from rljob_worker.supervisor.main import main

    sys.exit(main())
