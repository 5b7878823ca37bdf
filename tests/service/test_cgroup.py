"""Reading the memory limit, from a directory tree that imitates procfs and cgroupfs."""

import pytest

from streamrank.service.cgroup import read_memory_limit

V1 = ("4:cpu,memory:{}\n3:pids:/other\n0::/", "cgroup", "memory.limit_in_bytes", str(2**63 - 4096))
V2 = ("0::{}", "cgroup2", "memory.max", "max")


@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("cgroup", "mount_root", "limits", "expected"),
    [
        ("/a/b", "/", {".": None, "a": 900, "a/b": 500, "other": 1}, 500),
        ("/a/b", "/", {".": None, "a": 300, "a/b": None, "a/b/child": 1}, 300),
        ("/", "/", {".": 700}, 700),
        ("/docker/x/a", "/docker/x", {".": 700, "a": 600}, 600),
        ("/outside", "/docker/x", {".": 700}, 700),
        ("/a", "/", {}, None),
    ],
    ids=["own", "ancestor", "namespace", "subtree mount", "outside the mount", "no controller"],
)
def test_the_limit_is_the_smallest_on_the_cgroup_path(
    tmp_path, version, cgroup, mount_root, limits, expected
):
    template, file_system, file_name, unlimited = version
    mount_point = tmp_path / "fs"
    for directory, limit in limits.items():
        (mount_point / directory).mkdir(parents=True, exist_ok=True)
        (mount_point / directory / file_name).write_text(f"{limit or unlimited}\n")
    (tmp_path / "cgroup").write_text(template.format(cgroup) + "\n")
    (tmp_path / "mountinfo").write_text(
        "20 1 8:1 / / rw - ext4 /dev/sda rw\n"
        f"40 20 0:36 {mount_root} {mount_point} rw shared:9 - {file_system} cgroup rw\n"
    )
    assert read_memory_limit(tmp_path) == expected


def test_there_is_no_limit_without_procfs(tmp_path):
    assert read_memory_limit(tmp_path) is None
