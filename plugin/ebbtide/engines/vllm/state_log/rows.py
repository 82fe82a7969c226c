"""Which row of the log belongs to each of a worker's requests."""

import numpy as np


class LogRows:
    """There may be fewer rows than request slots, since the cache also limits how many can run."""

    def __init__(self, rows: int, request_slots: int) -> None:
        self.of_slot = np.zeros(request_slots, np.int32)
        self._of_request: dict[str, int] = {}
        self._free = list(reversed(range(rows)))
        self._just_removed: str | None = None

    def remove(self, request: str) -> None:
        row = self._of_request.pop(request, None)
        self._just_removed = None if row is None else request
        if row is not None:
            self._free.append(row)

    def add(self, request: str, slot: int) -> bool:
        """Gives the request a row, and returns whether it keeps the row and entries that it had.

        vLLM removes every request just before it adds it. Only with streaming input is it still
        there to be removed; a finished or preempted one has gone earlier.
        """
        if not self._free:
            raise RuntimeError("ebbtide: more requests are running than the cache has blocks for")
        self.of_slot[slot] = self._of_request[request] = self._free.pop()
        continues, self._just_removed = request == self._just_removed, None
        return continues
