"""Rounds a dense model, as it loads or in memory, with or without calibration."""
