"""What the GDN and KDA layers share, which is all but their projections and gates."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ebbtide.adapters.rules import why_no_steps
from ebbtide.adapters.self_check import why_not_on
from ebbtide.ops.delta import deferred_delta_step, fused_delta_step, prefill_delta_rule
from ebbtide.vllm import logger, prefill_choice
from ebbtide.vllm.gdn_batch import Prefills, Steps, split_batch, stepped_rows
from ebbtide.vllm.served_layer import ServedLayer

Rows = TypeVar("Rows", Steps, Prefills)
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
    prefix: str
    kv_cache: tuple[Tensor, ...]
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
        steps, prefills = split_batch(batch) if batch else (None, Prefills(slice(None), None))
        if steps:
            run_on(steps, self._step, inputs, out)
        if prefills:
            run = self._stock_prefill if self.why_stock_prefill else self._prefill
            run_on(prefills, run, inputs, out)

    def _batch(self) -> Any:
        by_layer = get_forward_context().attn_metadata
        return by_layer.get(self.prefix) if isinstance(by_layer, dict) else None

    @contextmanager
    def _as_the_batch(self, rows: Prefills) -> Iterator[None]:
        """Shows vLLM's own code only these rows."""
        context = get_forward_context()
        whole_batch, context.attn_metadata = context.attn_metadata, {self.prefix: rows.scheduled}
        try:
            yield
        finally:
            context.attn_metadata = whole_batch

    def _call(
        self, op: Callable[..., Tensor], inputs: Projections, out: Tensor, **routing: Any
    ) -> None:
        """The conv, the recurrence and the norm, from and into the pools."""
        q, k, v, g, beta, z = self._unpack(inputs)
        history, state = self.kv_cache[:2]
        norm = self._norm()
        op(
            *(q, k, v, g, beta, state),
            conv_state=history if is_conv_state_dim_first() else history.mT,
            conv_weight=self.conv1d.weight.squeeze(1),
            conv_bias=self.conv1d.bias,
            z=z,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            gate="sigmoid" if norm.gate == "sigmoid" else "silu",
            out_scale=self._out_scale(out),
            out=out.view(v.shape),
            null_slot=NULL_BLOCK_ID,
            **self._gates(),
            **routing,
        )

    def _step(self, inputs: Projections, out: Tensor, rows: Steps) -> None:
        step: Callable[..., Tensor] = fused_delta_step
        slots = rows.slots
        if self.log:
            log, layer, log_rows, _ = self.log
            slots = slots[:, 0] if slots.ndim == 2 else slots
            step = partial(
                deferred_delta_step, log=log, layer=layer, log_rows=log_rows[: len(slots)]
            )
        self._call(
            *(step, inputs, out),
            slots=slots,
            cu_seqlens=rows.cu_seqlens,
            num_accepted=rows.num_accepted,
        )

    def _prefill(self, inputs: Projections, out: Tensor, rows: Prefills) -> None:
        batch: Any = rows.metadata
        if batch is None:  # a profile run
            out.zero_()
            return
        checkpoint = batch.checkpoint
        self._call(
            *(prefill_delta_rule, inputs, out),
            slots=batch.non_spec_state_indices_tensor,
            cu_seqlens=batch.non_spec_query_start_loc,
            has_initial_state=batch.has_initial_state,
            checkpoint_offsets=checkpoint and checkpoint.checkpoint_offsets,
            checkpoint_slots=checkpoint and checkpoint.state_indices,
        )
