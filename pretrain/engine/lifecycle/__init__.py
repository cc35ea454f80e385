"""A run from outside its loop: planning it, opening it, branching from it, and ending one that diverged."""
