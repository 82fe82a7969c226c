"""How much more of the host's memory this process can take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    """The file names that a version of cgroups uses."""

    folder: str
    limit: str
    usage: str
    page_cache: tuple[str, str]  # in memory.stat. It counts as usage, but is given up on demand.


_V1 = _Version(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Version("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def available_bytes() -> int:
    """Heeds cgroups, since psutil gives the machine's memory and not a container's limit."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """Yields the free bytes of this process's cgroup and of its ancestors, whose limits apply too.

    That includes the root, which is where a container may see its own group.
    """
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version, own = _V1 if controllers else _V2, Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # The group isn't mounted, or its limit is "max".
                yield _room(CGROUPS / version.folder / group, version)


def _room(group: Path, version: _Version) -> int:
    limit, usage = (int((group / name).read_text()) for name in (version.limit, version.usage))
    counts = {}
    with suppress(OSError):  # Some sandboxes keep no statistics.
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return max(0, limit - usage + sum(int(counts.get(name, 0)) for name in version.page_cache))
