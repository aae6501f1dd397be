import pytest

from tokenmill import machine

VERSION_2 = {
    "jobs/memory.max": "1000",
    "jobs/memory.current": "700",
    "jobs/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
    "jobs/cpu.max": "50000 100000",
    "jobs/mine/memory.max": "max",
    "jobs/mine/cpu.max": "max 100000",
}
# A container sees its own group as the root, though the path names it from the host's.
VERSION_1 = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "700",
    "memory/memory.stat": "active_file 0\ntotal_active_file 100\ntotal_inactive_file 200",
    "cpu/cpu.cfs_quota_us": "50000",
    "cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/jobs/mine", VERSION_2), ("4:memory:/docker/a\n3:cpu,cpuacct:/docker/a", VERSION_1)],
)
def test_a_limit_above_this_process_binds_less_what_is_used(
    tmp_path, monkeypatch, membership, files
):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.available_memory(), machine.available_cores()) == (600, 1)
