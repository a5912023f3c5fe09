"""Helpers for tensors, devices, options and errors. They know nothing of optimizer state."""
