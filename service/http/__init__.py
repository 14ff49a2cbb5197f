"""The HTTP/1.1 protocol class that uvicorn runs. httptools does the parsing.

uvicorn's own class spends a task, a timer and two writes on each request, which is more than a small model's whole
inference. This one has a task and a timer for each connection, and one write for each reply.
"""

BODY_HAS_ARRIVED = "modelpool.body_has_arrived"
"""A key in the ASGI scope, which says that one `receive` will give the whole body without waiting."""
