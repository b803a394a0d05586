"""The public functions behind the commands. Each imports Paddle only after it has checked its arguments."""
