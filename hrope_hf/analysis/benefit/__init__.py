"""Whether structure helps: held-out loss, recall, and what hidden states and attention say of paragraphs."""
