"""Reading files as people save them: compression, encodings, tables, and what a table's columns mean."""
