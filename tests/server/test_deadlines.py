"""One connection's deadlines, over loopback, by a clock that only the test moves."""

import asyncio
import contextlib
import gc
import socket
import struct
import weakref

import pytest
import uvicorn
from uvicorn.server import ServerState

from bedplate_server.web import connections
from bedplate_server.web.connections import Connection, Timeouts

TIMEOUTS = Timeouts(request_s=30, send_s=60, keep_alive_s=120)
GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
LARGE = 8 << 20


def post(path, size):
    return b"POST %s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (path, size)


async def app(scope, receive, send):
    path = scope["path"]
    while path != "/refused" and (await receive()).get("more_body"):
        pass
    if path == "/slow":
        await receive()
    body = b"x" * LARGE if path == "/large" else b"done"
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class Client:
    def __init__(self, loop):
        self.now, self.is_dropped, self._loop = 0, False, loop
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.socket = socket.socket()
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            self.socket.connect(listener.getsockname())
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self.socket.settimeout(60)
            self._accepted, _ = listener.accept()
        self._accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def start(self):
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_keep_alive=10**6)
        arguments = {"config": config, "server_state": ServerState(), "app_state": {}}
        self.served = Connection(TIMEOUTS, self._note_drop, _loop=self._loop, **arguments)
        self._loop.run_until_complete(
            self._loop.connect_accepted_socket(lambda: self.served, self._accepted)
        )

    def _note_drop(self):
        self.is_dropped = True

    def settle(self):
        for _ in range(10):
            self._loop.run_until_complete(asyncio.sleep(0))

    def send(self, data):
        self.socket.sendall(data)
        self.settle()

    def wait(self, seconds):
        """Return whether the connection is still open."""
        self.now += seconds
        self.served.close_if_overdue(self.now)
        self.settle()
        return not self.is_dropped

    def read(self):
        data = self.socket.recv(1 << 16)
        self.settle()
        return data


@pytest.fixture
def client(monkeypatch):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        client = Client(loop)
        monkeypatch.setattr(connections, "monotonic", lambda: client.now)
        client.start()
        yield client
        client.socket.close()
        if client.served:
            client.served.transport.abort()
        client.settle()


def test_a_connection_that_sends_nothing(client):
    assert (client.wait(29), client.wait(2), client.read()) == (True, False, b"")


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("start", [GET[:-2] + b"X: ", post(b"/", 1000)], ids=["headers", "body"])
def test_a_trickle_does_not_put_off_the_deadline(client, start, is_kept):
    if is_kept:
        client.send(GET)
        assert client.read().endswith(b"done")
        assert client.wait(100)
    client.send(start)
    for _ in range(29):
        assert client.wait(1)
        client.send(b"a")
    assert not client.wait(2)
    assert client.read().startswith(b"HTTP/1.1 408")


def test_a_slow_upload_may_take_as_long_as_it_needs(client):
    client.send(post(b"/", 50 * 20480))
    for _ in range(50):
        assert client.wait(20)
        client.send(b"a" * 20480)
    assert client.read().endswith(b"done")


def test_a_fast_start_buys_no_long_stall(client):
    client.send(post(b"/", 10**6) + b"a" * 50_000)
    assert (client.wait(29), client.wait(2)) == (True, False)


def test_the_body_of_a_refused_request_earns_no_time(client):
    client.send(post(b"/refused", 10**12))
    assert client.wait(20)
    client.send(b"a" * 40_000)
    assert not client.wait(20)
    assert client.read().endswith(b"done")


def test_an_idle_connection_is_kept_from_its_last_reply(client):
    for _ in range(3):
        client.send(GET)
        assert (client.read().endswith(b"done"), client.wait(119)) == (True, True)
    assert (client.wait(2), client.read()) == (False, b"")


def test_a_connection_that_its_client_resets_is_freed_at_once(client):
    client.send(GET)
    assert client.read().endswith(b"done")
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.socket.close()
    client.settle()
    assert client.is_dropped
    connection, client.served = weakref.ref(client.served), None
    gc.collect()
    assert connection() is None


def test_a_slow_answer_is_not_the_clients_fault(client):
    client.send(post(b"/slow", 0) + GET[:10])
    assert client.wait(10**4)


def test_a_reply_that_is_not_read(client):
    client.send(post(b"/large", 0))
    assert client.wait(0)
    assert client.wait(59)
    assert not all(client.wait(61) for _ in range(3))  # The kernel may still take a little.
    with pytest.raises(ConnectionResetError):
        all(client.read() for _ in range(1000))


def test_a_slow_reader_gets_everything(client):
    """It takes far less at a time than makes the kernel ask for more."""
    client.send(post(b"/large", 0))
    num_read = client.read().partition(b"\r\n\r\n")[2].count(b"x")
    for _ in range(12):
        num_read += sum(len(client.read()) for _ in range(3))
        assert client.wait(50)
    while num_read < LARGE:
        data = client.read()
        assert data
        num_read += len(data)
    assert num_read == LARGE
