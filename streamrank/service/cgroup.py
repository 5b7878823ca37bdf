"""The memory limit that Linux control groups impose on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}  # v1 and v2


def read_memory_limit(proc_directory: Path = Path("/proc/self")) -> int | None:
    """Return the smallest limit in bytes of the process's cgroup and its visible ancestors."""
    limits = []
    with suppress(OSError):  # no procfs
        for path in _find_limit_files(proc_directory):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(path.read_text()))
    return min(limits, default=None)


def _find_limit_files(proc_directory: Path) -> Iterator[Path]:
    cgroups = {}  # by file system type
    for line in (proc_directory / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (proc_directory / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind = file_system.partition(" ")[0]
        if (cgroup := cgroups.get(kind)) is None:
            continue
        # A container may mount only its own subtree, which is then `root`.
        root, mount_point = (field.replace(r"\040", " ") for field in mount.split(" ")[3:5])
        relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
        for directory in (relative, *relative.parents):
            yield Path(mount_point, directory, _LIMIT_FILES[kind])
