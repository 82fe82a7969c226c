"""SGLang's own clear and copy of slots, on the wide view of its states."""

import pytest
import torch
from test_sglang_bookkeeping import start
from torch.utils._python_dispatch import TorchDispatchMode

from ebbtide.engines.sglang import api, wide_slots

pytestmark = pytest.mark.slow


class WrittenTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._schema.is_mutable:
            self.seen.add((op.overloadpacket.__name__, args[0].dtype))
        return op(*args, **kwargs or {})


def test_slots_are_cleared_and_copied_bit_for_bit(tmp_path):
    """Random bits include NaNs of every kind. Only the first two pools can be viewed as wide."""
    with start(tmp_path, "mamba", [], drafts=True) as server:
        pool = server.runner.token_to_kv_pool_allocator.state.pool
        convs = pool.mamba_cache.conv
        for dtype, columns, is_wide in [
            (torch.float32, slice(None), True),
            (torch.bfloat16, slice(8, None), True),
            (torch.float32, slice(1, 9), False),
            (torch.float32, slice(6), False),
            (torch.float16, slice(None, None, 2), False),
        ]:
            bits = torch.randint(256, (2, 9, 3, 5, 64), dtype=torch.uint8)
            states = bits.view(dtype)[..., columns]
            pool.mamba_cache = cache = api.MambaPool.State(conv=convs, temporal=states)
            expected = bits.clone()
            own = expected.view({2: torch.int16, 4: torch.int32}[dtype.itemsize])[..., columns]
            own[:, [1, 4]] = 0
            own[:, [5, 7]] = own[:, [2, 8]]
            with WrittenTypes() as written:
                pool.clear_slots(torch.tensor([1, 4]))
                pool.copy_from(torch.tensor([2, 8]), torch.tensor([5, 7]))
            assert torch.equal(bits, expected)
            assert pool.mamba_cache is cache
            wide = {name for name, kind in written.seen if kind == wide_slots.WIDE}
            assert wide == ({"index_fill_", "index_put_"} if is_wide else set())
