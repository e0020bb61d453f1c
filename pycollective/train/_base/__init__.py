"""What all trainers share: checks of arguments, the base estimator, and keeping ranks in step."""
