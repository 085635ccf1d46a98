"""`--samples N`: the samples that are here stand for a training set of that size."""
