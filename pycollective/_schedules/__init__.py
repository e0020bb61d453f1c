"""Algorithms as schedules: what they are, the checker that proves them, and how one is chosen."""
