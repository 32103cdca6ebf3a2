import pytest

from tailrace_executor.memory import available_memory

V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": "5000\n",
    "sys/fs/cgroup/pod/memory.current": "3000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 1\ninactive_file 400\nactive_file 100\n",
}
V1 = {
    "proc/self/cgroup": "4:memory:/seen/from/the/host\n1:cpu:/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 9\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize(("files", "expected"), [({"proc/self/cgroup": "0::/\n"}, 10240), (V2, 2500), (V1, 1200)])
def test_the_tightest_limit_counts(tmp_path, files, expected):
    for name, text in (files | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 10 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == expected
