"""The HTML report. `build.py` fills the page, and `assets/` holds what runs in the browser."""
