"""The calling conventions of older libraries, so that code moves over by changing an import."""
