"""Every kind of source, as a Table. No reader runs code from a file, or looks at a column that is not used."""
