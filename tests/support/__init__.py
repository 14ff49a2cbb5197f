"""Models and servers for the tests."""
