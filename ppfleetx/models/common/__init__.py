"""The parts that families are built from."""
