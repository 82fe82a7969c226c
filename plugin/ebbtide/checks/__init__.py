"""Random inputs and float64 comparisons, shared by `doctor`, `bench` and the tests."""
