"""What a run needs and a reader can skip, one job a file.

The names in here are internal; those that programs may rely on are exported by train.py. This file
imports nothing, so that signals can be held back before torch loads.
"""
