"""Clients that keep a server busy while a test does something else to it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def traffic(request, clients=4):
    """Calls `request` again and again, and yields the list of its results. An exception in it fails the test."""
    stop, results = threading.Event(), []

    def client():
        results.append(request())
        while not stop.wait(0.005):  # or it would take the CPUs from the rest of the test
            results.append(request())

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
        for one in running:
            one.result()
