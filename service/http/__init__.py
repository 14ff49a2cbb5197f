"""The HTTP/1.1 protocol class that uvicorn runs. httptools does the parsing.

uvicorn's own class spends a task, a timer and two writes on each request, which is more than a small model's whole
inference. This one has a task and a timer for each connection, and one write for each reply.
"""

WHOLE_REQUEST = "modelpool.whole_request"
"""A key in the ASGI scope once all of the body has arrived. Its Cycle reads and replies with no messages or waiting."""
