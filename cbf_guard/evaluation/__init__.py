"""Measuring guarded against unguarded generation."""
