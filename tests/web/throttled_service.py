"""`python -m tests.web.throttled_service RELEASE_PATH ARGUMENTS...`: the CLI, with slow ingest."""

import runpy
import sys
import time
from pathlib import Path

from streamrank.pipeline.task import LocalTask


def throttle_ingest(release_path, set_attribute=setattr):
    """Patch `LocalTask.ingest_step` to take 0.1 s longer per batch until `release_path` exists."""
    original = LocalTask.ingest_step

    def ingest_slowly(*arguments, **keywords):
        if not release_path.exists():
            time.sleep(0.1)
        return original(*arguments, **keywords)

    set_attribute(LocalTask, original.__name__, ingest_slowly)


if __name__ == "__main__":
    throttle_ingest(Path(sys.argv.pop(1)))
    runpy.run_module("streamrank", run_name="__main__")
