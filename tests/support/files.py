"""Writes files under a running server, which must never see a part of one."""


def put(path, content):
    """Writes a file whole, so that no reader sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (hidden := path.with_name(".partial")).write_bytes(content.encode() if isinstance(content, str) else content)
    hidden.replace(path)


def publish(place, files):
    """Makes a folder appear with all of its files at once."""
    for name, content in files.items():
        put(place.with_name(".partial") / name, content)
    place.with_name(".partial").rename(place)
    return place
