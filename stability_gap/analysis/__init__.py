"""From curves to metrics, tables and figures. Nothing here imports torch."""
