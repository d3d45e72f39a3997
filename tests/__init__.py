"""A regular package, or the `tests` that verl installs would be imported in its place."""
