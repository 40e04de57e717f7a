"""The built-in datasets and their collators."""
