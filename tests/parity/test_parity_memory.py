"""How much memory parity believes that it can take."""

from types import SimpleNamespace

import pytest

from ebbtide.parity import memory

GIB = 2**30
V1 = {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": 3 * GIB}
V2 = {"pod/memory.max": 8 * GIB, "pod/memory.current": 3 * GIB, "pod/own/memory.current": GIB}


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        ("0::/", {}, 64),
        ("0::/", {"memory.max": "max", "memory.current": GIB}, 64),
        ("0::/pod/own", V2 | {"pod/own/memory.max": "max"}, 5),
        ("0::/pod/own", V2 | {"pod/own/memory.max": 3 * GIB}, 2),
        ("0::/pod", V2 | {"pod/memory.stat": f"anon {GIB}\ninactive_file {2 * GIB}"}, 7),
        ("5:cpu:/\n4:memory:/docker/unmounted", V1, 5),
        ("4:memory:/", V1 | {"memory/memory.stat": f"total_active_file {GIB}"}, 6),
        ("4:memory:/", V1 | {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_memory_is_bound_by_cgroups(membership, files, gib, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    assert memory.available_bytes() == gib * GIB
