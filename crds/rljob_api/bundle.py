"""What `rljob submit`, the operator and a trainer agree on about `spec.bundle`, a tar archive of local files."""

from rljob_api.spec.job import GROUP

# A small one is this key of a ConfigMap in `files`. Any other lies in the job's storage.
BUNDLE_KEY = ".rljob-bundle.tar"
# The archive's files are under TREE. Its first member holds the working directory's path in there.
TREE = "tree"
WORKING_DIRECTORY = "working-directory"
# A job does not start while it has this label: its bundle has yet to reach its claim.
UPLOADING_LABEL = f"{GROUP}/uploading"


def bundle_path(digest: str) -> str:
    """Beside the output folders, so that jobs with the same storage and files share one."""
    return f"bundles/{digest}.tar"
