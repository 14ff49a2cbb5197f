"""The HTTP transport. A small inference request goes straight from `connection` to `gateway`, and others by ASGI."""
