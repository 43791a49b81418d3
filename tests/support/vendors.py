"""Model APIs that follow a script, and package registries. Run by `support.programs`, under their real names.

Each model asks its agent to run script.sh, and answers the result with DONE. Requests go to seen.jsonl.
"""

import base64
import hashlib
import http.server
import json
import ssl
import sys
import threading
from pathlib import Path

DONE = "The scripted work is done."
PLAIN_PORT = 4000
TARBALL = "is-number-7.0.0.tgz"

_TOKENS = {"input_tokens": 1, "output_tokens": 1}


def anthropic(request, script):
    tools = {tool["name"].lower(): tool["name"] for tool in request.get("tools", [])}
    if "bash" in tools and '"tool_result"' not in json.dumps(request["messages"]):
        block = {"type": "tool_use", "id": "toolu_1", "name": tools["bash"], "input": {}}
        arguments = json.dumps({"command": script, "description": "Do the work"})
        delta, reason = {"type": "input_json_delta", "partial_json": arguments}, "tool_use"
    else:
        block, delta, reason = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}, "end_turn"
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": request.get("model", "claude"),
        "content": [],
    }
    return [
        {"type": "message_start", "message": {**message, "usage": _TOKENS}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": _TOKENS},
        {"type": "message_stop"},
    ]


def openai_responses(request, script):
    if '"function_call_output"' in json.dumps(request["input"]):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": DONE}]}
    else:
        arguments = json.dumps({"cmd": script, "yield_time_ms": 30000})
        item = {"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": arguments}
    return [
        {"type": "response.created", "response": {"id": "resp_1"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1", "usage": {**_TOKENS, "total_tokens": 2}}},
    ]


def openai_chat(request, script):
    """aider has no tools: the script is the reply itself, an edit in its format."""
    if request.get("stream"):
        return _openai_chat_with_tools(request, script)
    text = "Fix add" if "commit message" in request["messages"][0]["content"] else script
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "gpt-4o", "choices": [choice]}


def _openai_chat_with_tools(request, script):
    tools = {tool.get("function", {}).get("name") for tool in request.get("tools") or ()} & {
        "bash",
        "run_shell_command",
    }
    delta, reason = {"role": "assistant", "content": DONE}, "stop"
    if tools and not any(message["role"] == "tool" for message in request["messages"]):
        arguments = json.dumps({"command": script, "description": "Do the work", "is_background": False})
        call = {"name": tools.pop(), "arguments": arguments}
        if script.startswith("read "):
            call = {"name": "read_file", "arguments": json.dumps({"file_path": script[5:]})}
        delta = {
            "role": "assistant",
            "tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": call}],
        }
        reason = "tool_calls"
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": request["model"]}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return [
        {**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage},
    ]


def gemini(request, script):
    part = {"text": DONE}
    if request.get("tools") and '"functionResponse"' not in json.dumps(request["contents"]):
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": script}}}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


_MODELS = {
    "/v1/messages": anthropic,
    ":streamRawPredict": anthropic,
    "/v1/responses": openai_responses,
    "/v1/chat/completions": openai_chat,
    "streamGenerateContent": gemini,
}


class Vendors(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    downloads = Path()

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (
            chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]
        ):
            raw += chunk
        body = raw.decode(errors="replace")
        self.note(body)
        path = self.path.partition("?")[0]
        if path == "/oauth/token":
            return self.reply(json.dumps(_login()))
        model = next((model for end, model in _MODELS.items() if path.endswith(end)), None)
        if model is None:
            return self.reply("{}", status=404)
        answer = model(json.loads(body), Path("script.sh").read_text())
        if isinstance(answer, dict):
            return self.reply(json.dumps(answer))
        named = (
            (f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in answer
        )
        self.reply("".join(named), "text/event-stream")

    def do_GET(self):
        self.note("")
        host, name = self.headers["Host"], self.path.strip("/").rpartition("/")[2]
        wheels = self.downloads / "wheels"
        if "Upgrade" in self.headers:  # Codex tries a WebSocket first, and takes this for "use HTTP"
            self.reply("{}", status=426)
        elif host == "pypi.org":
            found = [path.name for path in wheels.glob(f"{name}-*")]
            self.reply(
                "".join(f'<a href="https://files.pythonhosted.org/{n}">{n}</a>' for n in found), "text/html"
            )
        elif host == "files.pythonhosted.org":
            self.reply((wheels / name).read_bytes(), "application/octet-stream")
        elif self.path == "/is-number":
            self.reply(json.dumps(_package(self.downloads / TARBALL)))
        elif name == TARBALL:
            self.reply((self.downloads / TARBALL).read_bytes(), "application/octet-stream")
        else:
            self.reply("{}", status=200 if name == "hello" else 404)

    do_HEAD = do_GET

    def note(self, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        with open("seen.jsonl", "a") as file:
            file.write(json.dumps({"path": self.path, "headers": headers, "body": body}) + "\n")

    def reply(self, body, kind="application/json", status=200):
        raw = body if isinstance(body, bytes) else body.encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(raw)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else raw)

    def log_message(self, *_):
        pass


def _package(tarball):
    digest = base64.b64encode(hashlib.sha512(tarball.read_bytes()).digest()).decode()
    dist = {"tarball": f"https://registry.npmjs.org/is-number/-/{TARBALL}", "integrity": f"sha512-{digest}"}
    version = {"name": "is-number", "version": "7.0.0", "dist": dist}
    return {"name": "is-number", "dist-tags": {"latest": "7.0.0"}, "versions": {"7.0.0": version}}


def _login():
    claims = {"email": "tester@example.org", "https://api.openai.com/auth": {"chatgpt_account_id": "1"}}
    jwt = "e30." + base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=") + ".c2ln"
    return {"id_token": jwt, "access_token": jwt, "refresh_token": "refresh-me"}


if __name__ == "__main__":
    Vendors.downloads = Path(sys.argv[2])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("vendors.pem", "vendors.key")
    plain = http.server.ThreadingHTTPServer((sys.argv[1], PLAIN_PORT), Vendors)
    threading.Thread(target=plain.serve_forever, daemon=True).start()
    server = http.server.ThreadingHTTPServer((sys.argv[1], 443), Vendors)
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()
