"""The keys of each section. A field's docstring is its entry in the reference."""
