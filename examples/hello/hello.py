import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hello(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = f"Hello from replica {os.environ['ORLOP_SLOT']} on {os.environ['ORLOP_NODE']}\n".encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer((os.environ["ORLOP_BIND_ADDRESS"], int(os.environ["PORT"])), Hello).serve_forever()
