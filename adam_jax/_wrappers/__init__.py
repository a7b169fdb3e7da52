"""Transformations that run another one."""
