"""One module for each protocol that a request may come in, and the table of their routes."""
