"""How a model treats paragraphs: depth, edits, the shuffle, substitution and corpus statistics."""
