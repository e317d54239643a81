"""A reverse proxy as deployments have: TLS, a path prefix, and each request to the next replica."""

import contextlib
import http.client
import http.server
import itertools
import ssl
import subprocess
import threading

PREFIX = "/tools/milepost"


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        if not self.path.startswith(PREFIX):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", next(self.server.ports))) as replica:
            replica.request(self.command, self.path.removeprefix(PREFIX) or "/", body, dict(self.headers))
            reply = replica.getresponse()
            self.send_response_only(reply.status)
            for header in reply.getheaders():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(reply.read())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # a browser hangs up on what it no longer needs


@contextlib.contextmanager
def fronting(folder, *services):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", "key", "-out", "crt"], cwd=folder, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "crt", folder / "key")
    with _Server(("127.0.0.1", 0), _Relay) as server:
        server.ports = itertools.cycle([service.port for service in services])
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}{PREFIX}"
        finally:
            server.shutdown()
