"""What is not training. Run each tool as `python -m tools.NAME`."""
