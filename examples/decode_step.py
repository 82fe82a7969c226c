"""One decode step of a GDN layer for three requests, on the GPU if there is one."""

import torch

import ebbtide

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_dtype(torch.bfloat16)
requests, pool_slots, key_heads, value_heads, dim = 3, 8, 16, 32, 128

projection = torch.randn(requests, 2 * key_heads + 2 * value_heads, dim)
q, k, v, z = projection.split([key_heads, key_heads, value_heads, value_heads], 1)
g, beta = torch.randn(2, requests, value_heads)
channels = (2 * key_heads + value_heads) * dim
state = torch.zeros(pool_slots, value_heads, dim, dim, dtype=torch.float32)

out = ebbtide.fused_delta_step(
    *(q, k, v, g, beta, state),
    slots=torch.tensor([5, 0, 2], dtype=torch.int32),
    conv_state=torch.zeros(pool_slots, 3, channels).mT,
    conv_weight=torch.randn(channels, 4),
    A_log=torch.zeros(value_heads),
    dt_bias=torch.zeros(value_heads),
    z=z,
    norm_weight=torch.ones(dim),
)
print("output:", tuple(out.shape))
print("slots written:", state.flatten(1).any(1).nonzero()[:, 0].tolist())
