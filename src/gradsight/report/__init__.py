"""Results for people to read: in a terminal, and as self-contained pages."""
