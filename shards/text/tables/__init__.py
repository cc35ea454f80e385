"""Rows with named columns, from each format that holds them."""
