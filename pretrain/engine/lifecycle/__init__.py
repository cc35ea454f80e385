"""A run from outside its loop: describing it, opening it, branching from it, and ending one that diverged."""
