"""A layer of experts, and the operations that it is made of."""
