"""Summaries of a chosen length (LAAM), from documents of any length."""
