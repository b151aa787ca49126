"""Faster ways to take the same step: choosing them for a device, and checking them against the plain one."""
