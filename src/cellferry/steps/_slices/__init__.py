"""Alignment of tissue slices: a search over all poses, a refinement of the best, and a coupling of the spots."""
