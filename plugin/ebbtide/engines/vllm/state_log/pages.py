"""Writes exact states into vLLM's pages, from their checkpoints and the log."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ebbtide.engines.vllm.api import NULL_BLOCK_ID, BlockTables, KVCacheConfig, is_mamba_group
from ebbtide.engines.vllm.layers.served import ServedLayer
from ebbtide.ops.log import StateLog, export_states, flush_log

SKIP = -1


class Pages:
    """Its methods take log rows, which may be `SKIP`, and the slots of their requests in vLLM.

    Pages are found through each request's own block table, which outlasts a batch's.
    """

    def __init__(
        self,
        layers: Mapping[str, ServedLayer],
        log: StateLog,
        cache: KVCacheConfig,
        block_tables: BlockTables,
        live_columns: Tensor | None,
    ) -> None:
        """With a prefix cache, `live_columns` has the column of each request's live block."""
        self._layers, self._log, self._live_columns = list(layers.values()), log, live_columns
        # A pipeline stage also has the groups of which it holds no layer.
        groups = {
            index: group.layer_names
            for index, group in enumerate(cache.kv_cache_groups)
            if is_mamba_group(group) and group.layer_names
        }
        self._tables = [block_tables.block_tables[index].gpu for index in groups]
        group_of = {name: n for n, names in enumerate(groups.values()) for name in names}
        self._group_of_layer = self._tables[0].new_tensor([group_of[name] for name in layers])

    def flush(self, rows: Tensor, requests: Tensor) -> None:
        self._flush(rows, self._live_slots(requests))

    def write_boundaries(
        self, rows: Tensor, requests: Tensor, accepted: Tensor, computed: Tensor, block: int
    ) -> None:
        """A block whose last token was just accepted gets the state after that token."""
        past, slots = computed % block, self._live_slots(requests)
        ended = self._slots(requests, computed // block - 1)
        ended.masked_fill_(past >= accepted, SKIP)
        export_states(
            self._log,
            states=self._pools(),
            slots=slots,
            destinations=ended,
            rewind=past,
            log_rows=rows,
            null_slot=NULL_BLOCK_ID,
            **self._layers[0].rounding(),
        )
        # Where the block that ended is the live one, its page must be exact too, so the log is
        # flushed. That happens only at the step's last token.
        self._flush(rows.masked_fill(ended[0] != slots[0], SKIP), slots)

    def _flush(self, rows: Tensor, slots: Tensor) -> None:
        flush_log(
            self._log,
            states=self._pools(),
            slots=slots,
            log_rows=rows,
            null_slot=NULL_BLOCK_ID,
            **self._layers[0].rounding(),
        )

    def _pools(self) -> Sequence[Tensor]:
        """Looked up each time, since vLLM replaces a layer's pools while it sizes its cache."""
        return [layer.kv_cache[1] for layer in self._layers]

    def _live_slots(self, requests: Tensor) -> Tensor:
        columns = 0 if self._live_columns is None else self._live_columns[requests]
        return self._slots(requests, columns)

    def _slots(self, requests: Tensor, columns: Tensor | int) -> Tensor:
        """The slots in these columns of the block tables, as `[layers, requests]`."""
        by_group = torch.stack([table[requests, columns] for table in self._tables])
        return by_group[self._group_of_layer]
