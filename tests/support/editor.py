"""An editor's side of the Agent Client Protocol."""

import json

OFFER = {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}


class Editor:
    """Answers each of the agent's requests with `answer`. `methods` has all that the agent has called."""

    def __init__(self, process, answer):
        self.process, self.answer, self.methods = process, answer, set()

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")
        self.process.stdin.flush()

    def hide(self):
        """Begin with another message than ACP's first, so that `run` does not recognise an editor."""
        self.send(method="_test/hello", params={})

    def call(self, method, **params):
        self.send(id=method, method=method, params=params)
        for line in self.process.stdout:
            message = json.loads(line)
            if "method" not in message:
                assert "result" in message, message
                return message["result"]
            self.methods.add(message["method"])
            if "id" in message:
                self.send(id=message["id"], result=self.answer)
        raise AssertionError(self.process.stderr.read())
