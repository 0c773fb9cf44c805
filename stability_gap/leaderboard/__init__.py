"""The mitigations, ranked under one tuning budget. docs/leaderboard.md is its page."""
