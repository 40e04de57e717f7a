"""The programs that speed.py and jobs.py compare. Each trains the same model, a step at a time, when told to."""
