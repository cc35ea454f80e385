"""Sphinx's settings. `make docs` builds the site."""

from polyenc import __version__

project, release = "polyenc", __version__
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme, html_title = "furo", f"polyenc {release}"
html_show_copyright = html_copy_source = False
smartquotes = False  # They would turn the two hyphens of a flag into a dash.
