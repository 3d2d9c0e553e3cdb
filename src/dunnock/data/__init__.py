"""Callers' data: arrays, ragged batches and rows on disk, checked against a graph's types."""
