"""The solver: pure state, the SAGA step, and the review between stages."""
