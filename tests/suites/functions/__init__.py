"""The cases that more_faults.py lists."""
