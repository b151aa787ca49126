"""Results, intervals, seeds and comparisons: arithmetic on arrays, with no model in sight."""
