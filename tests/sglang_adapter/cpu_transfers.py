"""HiCache's copies between the device and the host, where both are the CPU.

The tiny model has no attention, so only its recurrent states are copied.
"""

import ctypes

from sglang.srt.mem_cache.pool_host import base, common, mamba, mha, mla


def back_up_states(src_ptrs, dst, src_indices, dst_indices, item_size, **unused):
    """Like the kernel, it finds each layer by the address that the host pool noted at start-up."""
    for layer, address in enumerate(src_ptrs.tolist()):
        for slot, page in zip(src_indices.tolist(), dst_indices.tolist(), strict=True):
            ctypes.memmove(dst[page, layer].data_ptr(), address + slot * item_size, item_size)


def load_states(src, dst, src_indices, dst_indices, layer_id, **unused):
    dst[dst_indices] = src[src_indices, layer_id, 0]


def skip(*args, **kwargs):
    pass


KERNELS = [
    (mamba, "transfer_kv_mamba_lf_pf", back_up_states),
    (mamba, "transfer_kv_mamba_pf_lf", load_states),
    (mha, "transfer_kv_all_layer_lf_pf", skip),
    (mha, "transfer_kv_per_layer_pf_lf", skip),
    (mla, "transfer_kv_all_layer_mla_lf_pf", skip),
    (mla, "transfer_kv_per_layer_mla_pf_lf", skip),
]
GPU_ONLY = {name for _, name, _ in KERNELS}
REPLACED = [
    *KERNELS,
    (common, "_cuda_host_register", skip),
    (base, "HICACHE_HOST_MEMORY_RESERVE_BYTES", 0),  # a test machine may not have 10 GiB free
]
