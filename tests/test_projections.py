import pytest
import torch

from ebbtide.engines.common.projections import Heads


@pytest.mark.parametrize("value_dim", [16, 32])
def test_qkvz_gives_views_of_each_part(value_dim):
    parts = [torch.randn(5, *shape) for shape in [(2, 16)] * 2 + [(4, value_dim)] * 2]
    padded = torch.cat([*(part.flatten(1) for part in parts), torch.zeros(5, 8)], 1)
    views = Heads(2, 4, 16, value_dim).qkvz(padded[:, :-8])
    padded.neg_()
    assert all(torch.equal(view, -part) for view, part in zip(views, parts, strict=True))
