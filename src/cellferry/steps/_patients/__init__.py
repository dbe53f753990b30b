"""Samples as clouds of cells: their distances, a metric that separates their classes, and its evaluation."""
