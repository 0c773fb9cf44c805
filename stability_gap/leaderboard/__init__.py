"""The mitigations, ranked under one tuning budget. docs/results/leaderboard.md is its page."""
