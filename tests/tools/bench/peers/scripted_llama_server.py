"""Stands in for llama-server. It answers with zeros, and never answers a request for more than 8 tokens."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["n_predict"]
        if count > 8:
            threading.Event().wait()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"tokens": [0] * count}).encode())


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
