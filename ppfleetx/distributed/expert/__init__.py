"""Expert parallelism, and keeping the experts' loads even in a way that does not depend on the layout."""
