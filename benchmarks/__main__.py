"""Run the named benchmarks, or all except `soak`, each in a separate process."""

import subprocess
import sys
from pathlib import Path

NAMES = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[a-z]*.py")
    if '__name__ == "__main__"' in path.read_text()
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"unknown benchmark {', '.join(unknown)}: choose from {', '.join(NAMES)}")
failed = []
for name in sys.argv[1:] or [name for name in NAMES if name != "soak"]:
    print(f"\n=== {name}", flush=True)
    if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]):
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
