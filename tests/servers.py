"""Servers on loopback."""

import http.server
import threading
from contextlib import contextmanager

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer


@contextmanager
def ftp_server(root, password):
    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

    root.mkdir()
    Handler.authorizer.add_user("user", password, str(root), perm="elradfmw")
    server, is_done = FTPServer(("127.0.0.1", 0), Handler), threading.Event()

    def serve():
        while not is_done.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    try:
        yield f"ftp://user:{password}@127.0.0.1:{server.address[1]}"
    finally:
        is_done.set()
        thread.join()


@contextmanager
def webhook_server():
    """Yields its URL, and the paths and bodies of what was posted."""
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", posts
        finally:
            server.shutdown()
