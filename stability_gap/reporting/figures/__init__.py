"""Figures for a paper. Each kind is drawn on one pair of axes."""
