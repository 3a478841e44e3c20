"""Tuned tile tables, shipped as JSON."""
