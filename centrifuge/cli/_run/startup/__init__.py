"""This folder goes on the PYTHONPATH of the processes that a script starts, so it holds nothing else."""
