"""Runs in a guest: a web server on its loopback, with few imports so that it starts quickly.

usage: guest_server.py PORT [CERTIFICATE KEY]
It answers with the request as it arrived, except at the paths that `answer` names.
"""

import socket
import sys
from _thread import allocate_lock, start_new_thread

OK = b"HTTP/1.1 200 OK\r\n"
CANNED = {
    b"/long": OK + b"A: " + b"a" * 200_000 + b"\r\n\r\n",
    b"/garbage": b"\x00\x01\x02\r\n\r\n",
    b"/switch": b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n",
    b"/cut": OK + b"Content-Length: 10\r\n\r\nshort",
    b"/twice": (OK + b"Content-Length: 1\r\n\r\na") * 2,
    b"/refuse": b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno",
    b"/page": OK
    + b"Content-Type: text/html\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\n"
    + b"Cache-Control: max-age=60\r\nContent-Length: 4\r\n\r\npage",
}
gate = allocate_lock()
gate.acquire()


def answer(client):
    stream, head = client.makefile("rb"), b""
    while (line := stream.readline()).strip():
        head += line
    path = head.split()[1]
    pairs = (line.split(b": ", 1) for line in head.splitlines()[1:])
    headers = {name.lower(): value for name, value in pairs}
    if path in CANNED:
        client.sendall(CANNED[path])
    elif path == b"/socket":
        echo_messages(client, stream, headers[b"sec-websocket-key"])
    elif path == b"/stream":
        client.sendall(OK + b"\r\nfirst\n")
        gate.acquire()
        client.sendall(b"second\n")
    else:
        if path == b"/release":
            gate.release()
        body = stream.read(int(headers.get(b"content-length", 0)))
        while b"transfer-encoding" in headers and (size := int(stream.readline(), 16)):
            body += stream.read(size + 2)[:-2]
        whole = head + b"\r\n" + body
        client.sendall(OK + b"Content-Length: %d\r\n\r\n" % len(whole) + whole)


def echo_messages(client, stream, key):
    from _sha1 import sha1
    from binascii import b2a_base64

    accept = sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
    client.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        + b"Sec-WebSocket-Accept: %s\r\n\r\n" % b2a_base64(accept, newline=False)
    )
    while frame := stream.read(6):
        kind, size, mask = frame[0], frame[1] & 127, frame[2:]
        message = [byte ^ mask[at % 4] for at, byte in enumerate(stream.read(size))]
        client.sendall(bytes([kind, size, *message]))
        if kind & 15 == 8:
            break


def serve(client, tls):
    with tls.wrap_socket(client, server_side=True) if tls else client as stream:
        answer(stream)


def main(port, *certificate):
    tls = None
    if certificate:
        import ssl

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*certificate)
    listener = socket.create_server(("127.0.0.1", int(port)))
    while True:
        start_new_thread(serve, (listener.accept()[0], tls))


main(*sys.argv[1:])
