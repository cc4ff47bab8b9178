"""A SeaweedFS S3 server on loopback, and the settings that keep its clients on this machine."""

import contextlib
import http.client
import http.server
import json
import random
import socket
import subprocess
import threading
import time

BUCKET = "runs"


def free_ports(count):
    """Below the ports that the system hands out. SeaweedFS also takes each one plus 10,000."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 10_000))
            ports.add(port)
    return list(ports)


class S3Server:
    def __init__(self, folder):
        self._folder, self._ports = folder, dict(zip(("s3", "master", "volume", "filer"), free_ports(4), strict=True))
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3']}",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up-too",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }
        keys = [{"accessKey": "made-up", "secretKey": "made-up-too"}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        """Returns once an object can be written and read."""
        import s3fs

        command = ["weed", "server", f"-dir={self._folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += [f"-{part}.port={port}" for part, port in self._ports.items()]
        command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false", "-volume.max=100"]
        command += ["-master.volumeSizeLimitMB=1024", "-master.electionTimeout=1s", "-master.raftHashicorp"]
        with open(self._folder / "log", "a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        client = s3fs.S3FileSystem(
            key="made-up",
            secret="made-up-too",
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"retries": {"max_attempts": 0}},
            use_listings_cache=False,
        )
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                client.makedirs(BUCKET, exist_ok=True)
                client.pipe_file(f"{BUCKET}/ready", bytes(5000))
                return client.cat_file(f"{BUCKET}/ready")
            time.sleep(0.2)
        self.stop()
        raise RuntimeError("SeaweedFS did not start:\n" + (self._folder / "log").read_text()[-3000:])

    def stop(self):
        self._process.kill()
        self._process.wait()


def error_reply(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode() if code else b""


class Proxy:
    """Stands between one client and the server. Set `answer(method, path, forward)` to delay or replace replies."""

    def __init__(self, server):
        self.answer = lambda method, path, forward: forward()
        proxy, upstream = self, server.variables["AWS_ENDPOINT_URL"].removeprefix("http://")

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def relay(self):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                del self.headers["Expect"]

                def forward():
                    with contextlib.closing(http.client.HTTPConnection(upstream)) as connection:
                        connection.request(self.command, self.path, sent, dict(self.headers))
                        reply = connection.getresponse()
                        return reply.status, dict(reply.getheaders()), reply.read()

                status, headers, body = proxy.answer(self.command, self.path, forward)
                self.send_response_only(status)
                headers.pop("Transfer-Encoding", None)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
