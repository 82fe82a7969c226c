"""What the GDN and KDA layers share, which is all but their projections and gates."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide.engines.common.rules import FallbackReasons
from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.layers.delta_batch import Prefills, Steps, split_batch, stepped_rows
from ebbtide.engines.vllm.layers.gdn_metadata import StepBackend
from ebbtide.engines.vllm.layers.served import REPLAYSSM_LAYOUT, ServedLayer
from ebbtide.ops.batch import NO_PROMPTS, NO_STEPS
from ebbtide.ops.delta_batch import Packed, Weights, delta_batch

Rows = TypeVar("Rows", Steps, Prefills)
Projections = Sequence[Tensor]  # each with a row for every token


def run_on(
    rows: Rows, run: Callable[[Projections, Tensor, Rows], None], inputs: Projections, out: Tensor
) -> None:
    """Runs a kernel on those of the batch's tokens that belong to `rows`."""
    own = out[rows.tokens]
    run([x[rows.tokens] for x in inputs], own, rows)
    if isinstance(rows.tokens, Tensor):  # indexing made a copy; FP8 can be scattered only as bytes
        out.view(torch.uint8)[rows.tokens] = own.view(torch.uint8)


def named_kernel(config: "api.VllmConfig", option: str) -> object:
    """The kernel that the user chose with one of vLLM's options, or None."""
    extra = config.additional_config
    named = extra.get(option, "auto") if isinstance(extra, dict) else "auto"
    return None if named == "auto" else named


class DeltaLayer(ServedLayer, api.MambaBase):
    """It comes before vLLM's class among a layer's bases."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._choose_kernels()

    @abstractmethod
    def _packed(self, inputs: Projections) -> Packed: ...

    @abstractmethod
    def _weights(self, out: Tensor) -> Weights: ...

    @abstractmethod
    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        """vLLM's prefill and norm. In its memory-profiling run, `rows` is None."""

    def stepped_rows(self, batch: object, rows: int) -> npt.NDArray[np.bool_]:
        assert isinstance(batch, api.GDNAttentionMetadata)
        return stepped_rows(batch, rows)

    def _choose_kernels(self) -> None:
        super()._choose_kernels()
        self.changes_trace = not self.fallback_reasons.step

    def _engine_fallback_reasons(self, config: "api.VllmConfig") -> FallbackReasons:
        """vLLM's option for a prefill kernel is named as our setting is, plus `_backend`."""
        option = f"{self.description.family.prefill_switch}_backend"
        named = named_kernel(config, option)
        prefill = f"--{option.replace('_', '-')} is {named}" if named else None
        return FallbackReasons(step=self._step_fallback_reason(config), prefill=prefill)

    def _step_fallback_reason(self, config: "api.VllmConfig") -> str | None:
        return REPLAYSSM_LAYOUT if config.cache_config.use_replayssm else None

    def get_attn_backend(self) -> "type[api.AttentionBackend]":
        """vLLM's runner calls this again after the cache is planned, when deferral is decided."""
        return StepBackend if self.is_deferred else super().get_attn_backend()

    def _serve(self, inputs: Projections, out: Tensor) -> None:
        batch, has_stock_prefill = self._batch(), bool(self.fallback_reasons.prefill)
        if batch is None:  # a profile run
            if has_stock_prefill:
                self._stock_prefill(inputs, out, None)
            else:
                out.zero_()
            return
        assert isinstance(batch, api.GDNAttentionMetadata)
        steps, prefills = split_batch(batch)
        if prefills and (has_stock_prefill or prefills.are_scattered):
            if steps:
                run_on(steps, self._launch, inputs, out)
            run = self._stock_prefill if has_stock_prefill else self._prefill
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
        log, layer, log_rows, _ = self.log or (None, 0, None, None)
        stepped = NO_STEPS if not steps else steps.logged_rows if log else steps.rows
        prompts = prefills.rows if prefills else NO_PROMPTS
        packed, weights = self._packed(inputs), self._weights(out)
        delta_batch(out, packed, self._pools(), weights, stepped, prompts, log, layer, log_rows)
