"""The one place that turns AnnData into checked arrays, and writes results back."""
