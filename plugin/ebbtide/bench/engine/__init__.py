"""`ebbtide bench engine`: a whole model's speed and cache capacity, with and without ebbtide."""
