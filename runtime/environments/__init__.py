"""Gives a version the packages that it was made with, in a virtual environment of its own."""
