"""What all trainers share: the base estimator, and checks of arguments and of ranks."""
