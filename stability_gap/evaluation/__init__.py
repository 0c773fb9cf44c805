"""The one evaluator: when it runs, on which data, at which weights, and by which engine."""
