"""Reads what the HTTP front sends, and asks the gRPC front the same."""

import json
import socket
from urllib.parse import urlsplit

import grpc
import openai

from draftwire.v1 import gateway_pb2, gateway_pb2_grpc


def events(response):
    """A whole stream's JSON events."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def over_grpc(client, **fields):
    """Each choice's chunks, joined into one."""
    request = gateway_pb2.GenerateRequest(**fields)
    answers = [gateway_pb2.Chunk() for _ in range(request.n or 1)]
    with grpc.insecure_channel(client.address) as channel:
        for event in gateway_pb2_grpc.GatewayServiceStub(channel).Generate(request):
            if event.HasField("chunk"):
                answer = answers[event.chunk.choice]
                text = answer.text + event.chunk.text
                answer.MergeFrom(event.chunk)
                answer.text = text
    return answers


def connect(url):
    parts = urlsplit(url)
    return socket.create_connection((parts.hostname, parts.port), timeout=20)


def post_and_hold(url, path, body):
    """Sends a request, and returns its connection unread."""
    content = json.dumps(body).encode()
    connection = connect(url)
    head = f"POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def openai_client(gateway):
    transport = openai.DefaultHttpxClient(trust_env=False)
    settings = {"api_key": "none", "max_retries": 0, "http_client": transport}
    return openai.OpenAI(base_url=f"{gateway.url}/v1", **settings)


def named_events(response):
    """A whole stream of the Responses or Messages API."""
    assert response.status_code == 200, response.text
    *blocks, rest = response.text.split("\n\n")
    pairs = [block.removeprefix("event: ").split("\ndata: ") for block in blocks]
    found = [json.loads(data) for _, data in pairs]
    assert (rest, [name for name, _ in pairs]) == ("", [each["type"] for each in found])
    return found
