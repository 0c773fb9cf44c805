"""One run. run.py locks and stores it, build.py makes its parts, and trainer.py is the loop."""
