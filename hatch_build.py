"""The build hook that precompiles the kernels. HATCH_BUILD_NO_HOOKS=true skips it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PRECOMPILED_PATH = "streamrank/precompiled"


class PrecompileHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._temporary_directory = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        output_directory = Path(
            self.root if is_editable else self._temporary_directory.name, PRECOMPILED_PATH
        )
        self.app.display_info("Compiling the kernels, which takes a minute or two.")
        command = [sys.executable, "-m", "streamrank.cli.precompile", output_directory]
        # numba's other variables would produce kernels that a default process does not load.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name == "NUMBA_CACHE_DIR" or not name.startswith("NUMBA_")
        }
        if subprocess.run(command, cwd=self.root, env=environment).returncode:
            self.app.display_warning("Precompilation failed: the kernels compile at first use.")
        elif not is_editable:
            build_data["force_include"][str(output_directory)] = PRECOMPILED_PATH

    def finalize(self, version, build_data, artifact_path):
        self._temporary_directory.cleanup()
