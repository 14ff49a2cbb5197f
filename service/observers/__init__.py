"""What is told of each request once it has ended: metrics, logs and traces."""
