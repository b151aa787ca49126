"""The estimators of depth, of the shuffle and of corpus statistics."""
