"""What made a run, beyond its settings: the user's code and data, and the packages that it names.

origin.py compares that with what a stored run or checkpoint says. user_code.py digests the code:
from its files (modules.py), or from memory where a notebook or script defines it (live_code.py).
"""
