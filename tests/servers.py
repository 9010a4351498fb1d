"""Servers on loopback."""

import http.server
import json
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
def webhook_server(token):
    """It keeps what was posted, and where. It may be told to refuse, or to answer late."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.may_answer.wait(30)
            server.paths.add(self.path)
            server.received.append(body)
            self.send_response(server.refusals.pop() if server.refusals else server.status)
            self.send_header("Location", "/moved")
            self.send_header("Retry-After", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.received, server.refusals, server.status = set(), [], [], 200
        server.url = f"http://127.0.0.1:{server.server_port}/{token}"
        server.may_answer = threading.Event()
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.may_answer.set()
            server.shutdown()
