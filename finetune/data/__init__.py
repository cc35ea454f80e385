"""Task files in, examples out."""
