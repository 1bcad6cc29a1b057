"""Raw timings in, verdict and findings out. Pure functions, with no torch."""
