"""Estimates of memory and time for each layout of a model, made without building its weights."""
