"""From formula text to a syntax tree, and from that to its terms. Nothing here reads data."""
