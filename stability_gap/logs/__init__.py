"""Curves logged by other tools: files → series → the tasks' curves → runs.

`assemble.read_runs` is the way in, and shows the order of the stages.
"""
