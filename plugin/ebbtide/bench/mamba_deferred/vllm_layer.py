"""vLLM's Mamba-2 layer between its projection and its norm: the conv, and then a recurrence."""

from collections.abc import Callable

from torch import Tensor

from ebbtide.bench.mamba_deferred import layers
from ebbtide.checks.draw import Arguments

Recurrence = Callable[[Arguments], object]  # takes the arguments of `selective_state_update`


def vllm_layer(a: Arguments, recurrence: Recurrence) -> Callable[[Tensor | None], Tensor]:
    """The call takes the last step's accepted counts, and returns the output."""
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

    channels = layers.channels_of(a)
    # vLLM convolves in place, but a conv that is fed its own result at every step overflows.
    convolved = channels.new_empty_strided(channels.shape, channels.stride())
    update = layers.update_arguments(a, convolved)

    def call(num_accepted: Tensor | None) -> Tensor:
        causal_conv1d_update(
            *(channels, a["conv_state"], a["conv_weight"], a["conv_bias"], "silu"),
            conv_state_indices=update["state_batch_indices"],
            num_accepted_tokens=num_accepted,
            query_start_loc=update["cu_seqlens"],
            max_query_len=len(channels) // len(a["slots"]),
            out=convolved,
        )
        recurrence(update | {"num_accepted_tokens": num_accepted})
        return a["out"]

    return call
