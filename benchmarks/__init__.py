"""Comparisons with other libraries, and recorded results. Not part of the installed package."""
