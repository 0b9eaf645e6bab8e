"""A subclass of `Finding` that has a name, in any file here, is part of every diagnosis."""
