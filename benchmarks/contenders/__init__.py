"""The programs that speed.py compares. Each trains the same model, a step at a time, when told to."""
