"""The runs behind docs/results.md, and the code that writes that page from their saved results."""
