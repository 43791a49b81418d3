"""The servers that tokens are used against. Run by `support.remote`, in the test internet's folder.

The API writes each request to seen.jsonl. The OAuth server is Authlib's. GitHub cannot run here, so a
stand-in verifies the app's JWT with PyJWT and answers as GitHub's REST documentation says.
"""

import gzip
import hashlib
import http.server
import json
import os
import secrets
import ssl
import sys
import threading
import time
from pathlib import Path
from urllib.parse import parse_qsl

import flask
import jwt
import werkzeug.serving
from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2.rfc6749 import ClientMixin, TokenMixin, grants
from websockets.sync.server import serve

WEBSOCKET, ISSUERS, LAST = 7443, 9443, 6443  # the last has a certificate that nobody trusts
CLIENT_SECRET = "client secret/with+odd:chars"


def note(name, **record):
    with open(name, "a") as file:
        file.write(json.dumps(record) + "\n")


def until_exists(name):
    deadline = time.monotonic() + 120
    while not os.path.exists(name) and time.monotonic() < deadline:
        time.sleep(0.01)


class Api(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        path, _, query = self.path.partition("?")
        self.query = dict(parse_qsl(query))
        self.seen = {name.lower(): value for name, value in self.headers.items()}
        note(
            "seen.jsonl", method=self.command, path=self.path, headers=self.seen, peer=self.client_address[1]
        )
        self.credential = self.seen.get("authorization", "").encode("latin-1")
        getattr(self, "at_" + path.strip("/"), self.at_any)()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_TRACE = handle_request

    def log_message(self, *_):
        pass

    def body(self):
        if "transfer-encoding" in self.seen:
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
        left = int(self.seen.get("content-length", 0))
        while left and (data := self.rfile.read(min(left, 1 << 16))):
            left -= len(data)
            yield data

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def stream(self, pieces):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def at_any(self):
        note("bodies.jsonl", body=b"".join(self.body()).decode())
        self.reply(b"ok\n")

    def at_echo(self):
        self.reply(json.dumps(self.seen).encode(), X_Echo=self.credential.decode("latin-1"))

    def at_gzip(self):
        self.reply(gzip.compress(bytes(300_000) + self.credential), Content_Encoding="gzip")

    def at_unchanged(self):
        self.reply(b"", 304, Content_Encoding="br")

    def at_brotli(self):
        self.reply(self.credential[::-1], Content_Encoding="br")

    def at_split(self):
        self.stream(
            time.sleep(0.08) or self.credential[at : at + 9] for at in range(0, len(self.credential), 9)
        )

    def at_garbage(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n" + self.credential + b"\r\n\r\n")

    def at_short(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\npart\n\r\n")
        self.close_connection = True

    def at_old(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nuntil the end\n")
        self.close_connection = True

    def at_bye(self):
        """Closes a connection that it said it would keep."""
        self.reply(b"bye\n")
        self.close_connection = True

    def at_events(self):
        def events():
            yield self.query.get("first", "data: one\n\n").encode()
            until_exists(self.query["gate"])
            yield b"data: two\n\n"

        self.stream(events())

    def at_abandoned(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\none\n\r\n")
        self.close_connection = True
        try:
            self.rfile.read()
        finally:
            Path(self.query["gate"]).touch()

    def at_digest(self):
        digest = hashlib.sha256()
        for data in self.body():
            digest.update(data)
        self.reply(digest.hexdigest().encode())

    def at_mirror(self):
        self.stream(self.body())

    def at_early(self):
        self.reply(b"too large\n", 413)
        for _ in self.body():
            pass


def websocket(connection):
    connection.send(connection.request.headers["Authorization"])
    note("seen.jsonl", method="GET", path="/ws", headers=dict(connection.request.headers))
    for message in connection:
        connection.send(message)


app = flask.Flask(__name__)
behaviour = {}
access_tokens = {}  # to when each expires
refresh_tokens = {}  # to the access token that came with each


@app.post("/behave")
def behave():
    behaviour.clear()
    behaviour.update(flask.request.json)
    return {}


@app.before_request
def misbehave():
    if "reply" in behaviour and flask.request.path not in ("/behave", "/resource"):
        return behaviour["reply"], behaviour.get("status", 200), behaviour.get("headers", {})


@app.after_request
def delay(response):
    if flask.request.path == "/token":
        note("grants.jsonl", status=response.status_code, form=flask.request.form.to_dict())
        if "gate" in behaviour:
            until_exists(behaviour["gate"])
    return response


class Client(ClientMixin):
    def __init__(self, name):
        self.name = name

    def get_client_id(self):
        return self.name

    def check_client_secret(self, secret):
        return secret == CLIENT_SECRET

    def check_endpoint_auth_method(self, method, endpoint):
        return method == {"public": "none", "poster": "client_secret_post"}.get(
            self.name, "client_secret_basic"
        )

    def check_grant_type(self, grant_type):
        return True

    def get_allowed_scope(self, scope):
        return scope or ""


class Refresh(TokenMixin, str):
    def check_client(self, client):
        return True

    def get_scope(self):
        return "read"


class ClientCredentials(grants.ClientCredentialsGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = ("client_secret_basic", "client_secret_post")


class Rotating(grants.RefreshTokenGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = ("client_secret_basic", "none")
    INCLUDE_NEW_REFRESH_TOKEN = True

    def authenticate_refresh_token(self, token):
        return Refresh(token) if token in refresh_tokens else None

    def authenticate_user(self, token):
        return "someone"

    def revoke_old_credential(self, token):
        access_tokens.pop(refresh_tokens.pop(token), None)


def save_token(token, request):
    access_tokens[token["access_token"]] = time.time() + token["expires_in"]
    refresh_tokens[token.get("refresh_token")] = token["access_token"]


def make_token(grant_type, client, include_refresh_token=True, **_):
    token = {"token_type": "Bearer", "access_token": "at-" + secrets.token_hex(16)}
    token["expires_in"] = behaviour.get("lifetime", 3600)
    return token | ({"refresh_token": "rt-" + secrets.token_hex(16)} if include_refresh_token else {})


oauth = AuthorizationServer(app, Client, save_token)
oauth.register_grant(ClientCredentials)
oauth.register_grant(Rotating)
oauth.register_token_generator("default", make_token)
app.add_url_rule("/token", "token", oauth.create_token_response, methods=["POST"])


@app.post("/sign-in")
def sign_in():
    refresh_tokens[token := "rt-" + secrets.token_hex(16)] = None
    return {"refresh_token": token}


@app.get("/resource")
def resource():
    token = flask.request.headers.get("Authorization", "").removeprefix("Bearer ")
    state = (
        "unknown" if token not in access_tokens else "ok" if access_tokens[token] > time.time() else "expired"
    )
    note("uses.jsonl", token=token, state=state)
    return state, 200 if state == "ok" else 401


def as_app():
    try:
        token = flask.request.headers["Authorization"].removeprefix("Bearer ")
        options = {"require": ["iat", "exp"]}
        claims = jwt.decode(token, Path("app.pub").read_text(), ["RS256"], issuer="1234", options=options)
        if claims["exp"] <= time.time() + 600 and flask.request.headers.get("User-Agent"):
            return
    except jwt.InvalidTokenError:
        pass
    flask.abort(flask.make_response({"message": "A JSON web token could not be decoded"}, 401))


@app.get("/repos/<account>/<repo>/installation")
def installation(account, repo):
    as_app()
    return {"id": 42} if account == "acme" else ({"message": "Not Found"}, 404)


@app.post("/app/installations/42/access_tokens")
def installation_token():
    as_app()
    expires = int(time.time()) + behaviour.get("lifetime", 3600)
    access_tokens[token := "ghs_" + secrets.token_hex(18)] = expires
    note("installation.jsonl", token=token, **flask.request.json)
    return {"token": token, "expires_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires))}, 201


@app.delete("/installation/token")
def revoke():
    token = flask.request.headers["Authorization"].removeprefix("Bearer ")
    return ("", 204) if access_tokens.pop(token, None) else ({"message": "Bad credentials"}, 401)


def tls(name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{name}.pem", f"{name}.key")
    return context


def api(address, port, context=None):
    server = http.server.ThreadingHTTPServer((address, port), Api)
    if context:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    return server


def main(address, only_port=None):
    if only_port:
        return api(address, int(only_port)).serve_forever()
    for server in (
        api(address, 80),
        api("", 443, tls("server")),
        serve(websocket, address, WEBSOCKET, ssl=tls("server"), max_size=None),
        werkzeug.serving.make_server("0.0.0.0", ISSUERS, app, threaded=True, ssl_context=tls("server")),
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    api(address, LAST, tls("untrusted")).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
