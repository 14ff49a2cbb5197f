"""`load`, Program and Predictor: a model in your own process."""
