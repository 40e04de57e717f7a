"""`ppfleetx verify`: the first steps of a config in its layout, and again in one process."""
