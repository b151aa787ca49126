"""The sections on paragraphs."""
