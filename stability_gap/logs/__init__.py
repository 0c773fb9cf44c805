"""Read curves that other programs have logged. `assemble.read_runs` is the way in.

1. `readers` opens each file. `tables`, `matrices` and `events` turn it into a `series.Log` per run.
2. `tasks` says which of a log's series are the tasks.
3. `producers` and `own_files` apply what is known about the tool that wrote the log.
4. `timeline` and `values` make curves of the series, and `checks` refuses curves that contradict
   how they were read.
"""
