"""What a container image is built from, and `modelpool pack`, which writes one's build context."""
