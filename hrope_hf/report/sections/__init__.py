"""One module for each part of the report. registry.py lists them."""
