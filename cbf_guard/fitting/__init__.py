"""Fitting a profile: rollouts, heads, prefix and calibration."""
