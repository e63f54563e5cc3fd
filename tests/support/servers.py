"""Real servers on loopback, and plain ways to talk to them."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from kdtree_jax.server.listener import listen
from kdtree_jax.server.model import ServedModel
from kdtree_jax.server.options import ServerOptions
from kdtree_jax.server.server import Server

MODEL = "toy/scripted"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ZONE = {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]}
ENDLESS = {"prompt": "la-", "max_tokens": 2000}


class Remote:
    def __init__(self, port, key=None):
        self.port = port
        self.key = key
        self.url = f"http://127.0.0.1:{port}"

    def openai(self):
        """It checks every reply against OpenAI's own types."""
        return openai.OpenAI(base_url=f"{self.url}/v1", **self._options(openai))

    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, **self._options(anthropic))

    def start(self, path, body=None, *, method=None, headers=None):
        """Sends a request, and returns its connection. A body of bytes goes as it is."""
        if headers is None:
            headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, *request, **options):
        """The status, and the reply as JSON, as a list of events or as text."""
        with closing(self.start(*request, **options)) as connection:
            return read(connection.getresponse())

    def ok(self, *request):
        status, reply = self.ask(*request)
        assert status == 200, reply
        return reply

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ok("/metrics"))
        samples = [s for family in families for s in family.samples if s.name == f"vllm:{name}"]
        assert samples, name
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def load(self):
        return self.metric("num_requests_running"), self.metric("num_requests_waiting")

    def _options(self, package):
        return {
            "api_key": self.key or "none",
            "max_retries": 0,
            "http_client": package.DefaultHttpxClient(trust_env=False),
            "_strict_response_validation": True,
        }


def read(response):
    text = response.read().decode()
    kind = response.getheader("content-type", "")
    if "event-stream" in kind:
        data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data")]
        return response.status, [each if each == "[DONE]" else json.loads(each) for each in data]
    return response.status, json.loads(text) if "json" in kind and text else text


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextmanager
def serving(client, **options):
    """A server in a thread. Any number can share an engine."""
    model = ServedModel.read(client.config, [MODEL, "alias"])
    server = Server(client, model, ServerOptions(**options))
    with listen("127.0.0.1", 0) as listener:
        remote = Remote(listener.getsockname()[1], *options.get("api_keys", ())[:1])
        remote.server = server
        remote.thread = threading.Thread(target=server.serve_on, args=(listener,), daemon=True)
        remote.thread.start()
        wait_until(lambda: server.started)
        try:
            yield remote
        finally:
            server.stop(now=True)
            remote.thread.join()
