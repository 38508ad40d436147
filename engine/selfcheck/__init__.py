"""Proves the tuned kernels and the step loop on this device: `python -m engine.selfcheck`."""
