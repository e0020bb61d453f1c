"""pycollective's own launchers: pc.run, and the supervisor behind `pycollective run`."""
