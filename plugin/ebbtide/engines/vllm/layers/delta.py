"""What the GDN and KDA layers share, which is all but their projections and gates."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide.engines.common.rules import why_no_chunks, why_no_steps
from ebbtide.engines.common.self_check import why_not_on
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.vllm import api, logger
from ebbtide.engines.vllm.layers.delta_batch import Prefills, Steps, split_batch, stepped_rows
from ebbtide.engines.vllm.layers.served import ServedLayer
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.ops.delta_batch import NO_PROMPTS, NO_STEPS, Packed, Pools, Weights, delta_batch

Rows = TypeVar("Rows", Steps, Prefills)
Projections = Sequence[Tensor]  # each with a row for every token


def run_on(
    rows: Rows, run: Callable[[Projections, Tensor, Rows], None], inputs: Projections, out: Tensor
) -> None:
    own = out[rows.tokens]
    run([x[rows.tokens] for x in inputs], own, rows)
    if isinstance(rows.tokens, Tensor):  # `own` is then a copy
        out.view(torch.uint8)[rows.tokens] = own.view(torch.uint8)


class DeltaLayer(ServedLayer, api.GatedDeltaNetAttention):
    @abstractmethod
    def _why_unfit(self) -> str | None:
        """Why vLLM's kernels must run the layer, among the reasons that its family has."""

    @abstractmethod
    def _packed(self, inputs: Projections) -> Packed: ...

    @abstractmethod
    def _weights(self, out: Tensor) -> Weights: ...

    @abstractmethod
    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        """Includes the norm. A profile run comes here too, with no rows."""

    def stepped_rows(self, batch: object, rows: int) -> npt.NDArray[np.bool_]:
        assert isinstance(batch, api.GDNAttentionMetadata)
        return stepped_rows(batch, rows)

    def _choose_kernels(self, prefill_switch: str) -> None:
        self.why_stock = self._why_unfit() or self._why_stock()
        self.why_stock_prefill = self.why_stock or self._why_stock_prefill(prefill_switch)
        self.changes_trace = not self.why_stock

    def _why_stock(self) -> str | None:
        if self.cache_config.use_replayssm:
            return "--use-replayssm has its own state layout"
        sizes = self.heads.key_dim, self.heads.value_dim
        device = torch.device(api.current_platform.device_type)
        return why_no_steps(*sizes, self.get_state_dtype()) or why_not_on(device, "delta", logger)

    def _why_stock_prefill(self, switch: str) -> str | None:
        """`switch` is one of our settings, and with `_backend` it is also an option of vLLM's."""
        config = api.get_current_vllm_config()
        if problem := (settings_of(config) or Settings()).why_off(switch):
            return problem
        option, extra = f"{switch}_backend", config.additional_config
        if isinstance(extra, dict) and (named := extra.get(option, "auto")) != "auto":
            return f"--{option.replace('_', '-')} is {named}"
        return why_no_chunks(config.model_config.dtype, self.heads.key_dim, self.heads.value_dim)

    def _serve(self, inputs: Projections, out: Tensor) -> None:
        batch = self._batch()
        if batch is None:  # a profile run
            if self.why_stock_prefill:
                self._stock_prefill(inputs, out, None)
            else:
                out.zero_()
            return
        assert isinstance(batch, api.GDNAttentionMetadata)
        steps, prefills = split_batch(batch)
        if prefills and (self.why_stock_prefill or prefills.are_scattered):
            if steps:
                run_on(steps, self._launch, inputs, out)
            run = self._stock_prefill if self.why_stock_prefill else self._prefill
            run_on(prefills, run, inputs, out)
        else:
            self._launch(inputs, out, steps, prefills)

    def _prefill(self, inputs: Projections, out: Tensor, rows: Prefills) -> None:
        self._launch(inputs, out, None, rows)

    def _launch(
        self,
        inputs: Projections,
        out: Tensor,
        steps: Steps | None,
        prefills: Prefills | None = None,
    ) -> None:
        """It looks up the weights and pools, which vLLM may replace between two batches."""
        conv_state, state = self.kv_cache[:2]
        pools = Pools(state, conv_state, not api.is_conv_state_dim_first(), api.NULL_BLOCK_ID)
        log, layer, log_rows, _ = self.log or (None, 0, None, None)
        stepped = NO_STEPS if not steps else steps.logged_rows if log else steps.rows
        prompts = prefills.rows if prefills else NO_PROMPTS
        packed, weights = self._packed(inputs), self._weights(out)
        delta_batch(out, packed, pools, weights, stepped, prompts, log, layer, log_rows)
