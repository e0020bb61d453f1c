"""Linear models: logistic regression, ridge regression and SGD."""
