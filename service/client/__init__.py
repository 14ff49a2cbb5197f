"""The Python client. It loads no engine."""

from modelpool.service.client.client import Client, Prediction

__all__ = ["Client", "Prediction"]
