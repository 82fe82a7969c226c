"""The tiny model on a whole text, from its weights, with no pool, cache or op of ours."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tiny_model import HEAD
from torch import Tensor


class Exact(NamedTuple):
    outputs: Tensor  # [tokens, layers * hidden]
    states: Tensor  # after each token: [layers, tokens, heads, V, K]
    channels: Tensor  # the conv's inputs: [layers, tokens, channels]

    def slot_after(self, length, family):
        """The conv's history and the state after this many tokens, as the pool lays them out."""
        history = F.pad(self.channels[:, :length], (0, 0, 3, 0))[:, -3:]
        return history if family == "kda" else history.mT, self.states[:, length - 1]


def recompute(model, text):
    run = {"gdn": _gdn, "kda": _kda, "mamba": _mamba}[model.family]
    hidden, results = model.embeddings[text], []
    for layer in model.layers:
        results.append(run(layer, hidden))
        hidden = hidden + results[-1][0]
    outputs, states, channels = zip(*results, strict=True)
    return Exact(torch.cat(outputs, 1), torch.stack(states), torch.stack(channels))


def _gdn(layer, hidden):
    channels, z = layer.in_proj_qkvz(hidden)[0].split([4 * HEAD, 2 * HEAD], 1)
    b, a = layer.in_proj_ba(hidden)[0].chunk(2, 1)
    q, k, v = _convolve(channels, layer.conv1d).split([1, 1, 2], 1)
    rates = layer.A_log.exp() * F.softplus(a + layer.dt_bias)
    y, states = _delta_rule(q, k, v, rates[..., None], b)
    return layer.out_proj(layer.norm(y, z).flatten(1))[0], states, channels


def _kda(layer, hidden):
    project = layer.forward_qkvbfg_fused if layer.do_fuse_qkvbfg else layer.forward_qkvbfg
    channels, b, a, z = project(hidden)
    q, k, v = _convolve(channels, layer.qkv_conv1d).chunk(3, 1)
    rates = layer.A_log.view(-1, 1).exp() * F.softplus(a + layer.dt_bias).view(v.shape)
    y, states = _delta_rule(q, k, v, rates, b)
    return layer.o_proj(layer.o_norm(y, z).flatten(1))[0], states, channels


def _mamba(layer, hidden):
    z, channels, dt = layer.in_proj(hidden)[0].split([2 * HEAD, 4 * HEAD, 2], 1)
    x, B, C = _convolve(channels, layer.conv1d).split([2, 1, 1], 1)
    dt = F.softplus(dt + layer.dt_bias)[..., None]
    y, states = _scan(C, B, x, (layer.A[:, None] * dt).exp(), dt, erases=False)
    y = y + layer.D[:, None] * x
    return layer.out_proj(layer.norm(y.flatten(1), z))[0], states, channels


def _convolve(channels, conv):
    """Gives `[tokens, heads, HEAD]`."""
    mixed = F.conv1d(F.pad(channels.T, (3, 0)), conv.weight, conv.bias, groups=len(conv.weight))
    return F.silu(mixed.T).unflatten(1, (-1, HEAD))


def _delta_rule(q, k, v, rates, b):
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return _scan(q * HEAD**-0.5, k, v, (-rates).exp(), b.sigmoid()[..., None], erases=True)


def _scan(queries, keys, values, decays, scales, erases):
    state, states = np.zeros((values.shape[1], HEAD, HEAD)), []
    tokens = (x.double().numpy() for x in (keys[:, :, None], values, decays[:, :, None], scales))
    for key, value, decay, scale in zip(*tokens, strict=True):
        state = state * decay
        update = value - (state * key).sum(2) if erases else value
        state = state + (scale * update)[..., None] * key
        states.append(state)
    states = torch.from_numpy(np.stack(states)).float()
    return (states * queries[:, :, None]).sum(3), states
