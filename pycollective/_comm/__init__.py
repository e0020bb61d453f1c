"""The communicator: how it starts, fails, recovers and closes, its threads and background calls."""
