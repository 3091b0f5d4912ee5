"""What a run needs and a reader can skip, one job a file.

This file imports nothing, so that signals can be held back before torch loads.
"""
