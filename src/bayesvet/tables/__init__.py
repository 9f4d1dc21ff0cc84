"""Tables from files and from memory, and the conversion of their columns to numbers or categories."""
