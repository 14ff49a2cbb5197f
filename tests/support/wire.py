"""HTTP as bytes on a socket."""

import json
import socket
from contextlib import contextmanager
from http.client import HTTPResponse


def request(path, body, headers=None, chunked=False):
    framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(body)}
    fields = "".join(
        f"{name}: {value}\r\n" for name, value in ({"Host": "localhost"} | framing | (headers or {})).items()
    )
    content = (body and b"%x\r\n%b\r\n" % (len(body), body)) + b"0\r\n\r\n" if chunked else body
    return f"POST {path} HTTP/1.1\r\n{fields}\r\n".encode() + content


class Wire:
    def __init__(self, connection):
        self.socket, self.send, self.stream = connection, connection.sendall, connection.makefile("rb")
        self.close, self.stream.close = self.stream.close, lambda: None  # each reply closes the stream that it read

    def makefile(self, _):
        return self.stream

    def whole_reply(self, method=None):
        reply = HTTPResponse(self, method=method)
        reply.begin()
        return reply.status, {name: value for name, value in reply.getheaders() if name != "date"}, reply.read()

    def reply(self, method=None):
        status, _, body = self.whole_reply(method)
        return status, json.loads(body or "null")

    def echoed(self):
        return self.reply()[1]["outputs"]["y"][0][0]

    def is_closed(self):
        try:
            return self.stream.read(1) == b""
        except ConnectionResetError:
            return True


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wire = Wire(connection)
        try:
            yield wire
        finally:
            wire.close()
