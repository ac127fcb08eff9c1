"""Images as files and URLs, and a web host for them on loopback."""

import base64
import contextlib
import http.server
import io
import threading


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image, format="PNG", **options):
    """Of an image, or of a file's bytes."""
    data = image if isinstance(image, bytes) else saved(image, format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(data).decode()}"


class Host(http.server.ThreadingHTTPServer):
    """`pages` has, by path, a file's bytes, a URL to redirect to, or a function that answers a handler."""

    def __init__(self, pages):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.requests = pages, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.hung_up = threading.Event()

    def handle_error(self, *_):
        self.hung_up.set()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        page = self.server.pages.get(self.path)
        if callable(page):
            return page(self)
        body = page if isinstance(page, bytes) else b""
        self.send_response(404 if page is None else 302 if isinstance(page, str) else 200)
        self.send_header(*(("location", page) if isinstance(page, str) else ("content-length", len(body))))
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *_):
        pass


def trickle(chunk, seconds):
    """A page that sends a chunk at that interval, until its reader hangs up or a minute's worth has gone."""

    def answer(handler):
        handler.send_response(200)
        handler.end_headers()
        for _ in range(int(60 / seconds)):
            handler.wfile.write(chunk)
            threading.Event().wait(seconds)

    return answer


@contextlib.contextmanager
def hosting(pages, tls=None):
    with Host(pages) as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()
