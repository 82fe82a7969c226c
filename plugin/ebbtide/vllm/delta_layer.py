"""What the GDN and KDA layers share, which is all but their projections and gates."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ebbtide.adapters.rules import why_no_steps
from ebbtide.adapters.self_check import why_not_on
from ebbtide.ops.delta import deferred_delta_step, fused_delta_step, prefill_delta_rule
from ebbtide.vllm import logger, prefill_choice
from ebbtide.vllm.gdn_batch import Prefills, Steps, split_batch, stepped_rows
from ebbtide.vllm.served_layer import ServedLayer

Rows = TypeVar("Rows", Steps, Prefills)
Arguments = dict[str, Any]
Projections = Sequence[Tensor]  # each with a row for every token


class Norm(NamedTuple):
    """The gated RMS norm after the recurrence."""

    weight: Tensor
    eps: float
    gate: str


def run_on(
    rows: Rows, run: Callable[[Projections, Tensor, Rows], None], inputs: Projections, out: Tensor
) -> None:
    own = out[rows.tokens]
    run([x[rows.tokens] for x in inputs], own, rows)
    if isinstance(rows.tokens, Tensor):  # `own` is then a copy
        out.view(torch.uint8)[rows.tokens] = own.view(torch.uint8)


class DeltaLayer(ServedLayer):
    # From vLLM's layer.
    conv1d: Any
    cache_config: Any
    get_state_dtype: Callable[[], tuple[torch.dtype, ...]]

    @abstractmethod
    def _why_unfit(self) -> str | None:
        """Why vLLM's kernels must run the layer, among the reasons that its family has."""

    @abstractmethod
    def _unpack(self, inputs: Projections) -> tuple[Tensor, ...]:
        """Views of q, k and v before the conv, the raw g and beta, and z."""

    @abstractmethod
    def _gates(self) -> dict[str, Any]:
        """The ops' arguments for finishing g and beta."""

    @abstractmethod
    def _norm(self) -> Norm: ...

    @abstractmethod
    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills) -> None:
        """Includes the norm. A profile run comes here too, with no metadata."""

    def _out_scale(self, out: Tensor) -> Tensor | None:
        """For an output that is to be quantised."""
        return None

    def stepped_rows(self, batch: Any, rows: int) -> npt.NDArray[np.bool_]:
        return stepped_rows(batch, rows)

    def _choose_kernels(self, prefill_switch: str) -> None:
        self.why_stock = self.why_stock_prefill = self._why_unfit() or self._why_stock()
        if not self.why_stock:
            sizes = self.heads.key_dim, self.heads.value_dim
            config = get_current_vllm_config()
            self.why_stock_prefill = prefill_choice.why_stock(config, prefill_switch, *sizes)

    def _why_stock(self) -> str | None:
        if self.cache_config.use_replayssm:
            return "--use-replayssm has its own state layout"
        sizes = self.heads.key_dim, self.heads.value_dim
        device = torch.device(current_platform.device_type)
        return why_no_steps(*sizes, self.get_state_dtype()) or why_not_on(device, "delta", logger)

    def _serve(self, inputs: Projections, out: Tensor) -> None:
        batch = self._batch()
        if not batch:  # a profile run
            if self.why_stock_prefill:
                self._stock_prefill(inputs, out, Prefills(slice(None), None))
            else:
                out.zero_()
            return
        steps, prefills = split_batch(batch)
        own = self._own_arguments(out)
        if steps:
            run_on(steps, partial(self._step, own), inputs, out)
        if prefills:
            run = self._stock_prefill if self.why_stock_prefill else partial(self._prefill, own)
            run_on(prefills, run, inputs, out)

    def _own_arguments(self, out: Tensor) -> Arguments:
        """The layer's weights and pools. vLLM may replace either between two batches."""
        conv, norm = self.conv1d, self._norm()
        return {
            "state": self.kv_cache[1],
            "conv_state": self._conv_state(),
            "conv_weight": conv.weight.squeeze(1),
            "conv_bias": conv.bias,
            "norm_weight": norm.weight,
            "norm_eps": norm.eps,
            "gate": "sigmoid" if norm.gate == "sigmoid" else "silu",
            "out_scale": self._out_scale(out),
            "null_slot": NULL_BLOCK_ID,
            **self._gates(),
        }

    def _call(
        self, op: Callable[..., Tensor], inputs: Projections, out: Tensor, arguments: Arguments
    ) -> None:
        """The conv, the recurrence and the norm, from and into the pools."""
        q, k, v, g, beta, z = self._unpack(inputs)
        op(q, k, v, g, beta, z=z, out=out if out.ndim == v.ndim else out.view_as(v), **arguments)

    def _step(self, own: Arguments, inputs: Projections, out: Tensor, rows: Steps) -> None:
        arguments = own | {"cu_seqlens": rows.cu_seqlens, "num_accepted": rows.num_accepted}
        if not self.log:
            self._call(fused_delta_step, inputs, out, arguments | {"slots": rows.slots})
            return
        log, layer, log_rows, _ = self.log
        slots = rows.live_slots
        arguments.update(slots=slots, log=log, layer=layer, log_rows=log_rows[: slots.shape[0]])
        self._call(deferred_delta_step, inputs, out, arguments)

    def _prefill(self, own: Arguments, inputs: Projections, out: Tensor, rows: Prefills) -> None:
        batch = rows.metadata
        routing = {
            "slots": batch.non_spec_state_indices_tensor,
            "cu_seqlens": batch.non_spec_query_start_loc,
            "has_initial_state": batch.has_initial_state,
            "checkpoint_offsets": batch.checkpoint and batch.checkpoint.checkpoint_offsets,
            "checkpoint_slots": batch.checkpoint and batch.checkpoint.state_indices,
        }
        self._call(prefill_delta_rule, inputs, out, own | routing)
