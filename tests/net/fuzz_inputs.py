"""Writes the fuzzer's first inputs into a folder; fuzz.c says how they are read."""
import pathlib
import struct
import sys

FIRST = 2**32 - 100
HELLO, CHALLENGE, JOIN, WELCOME, DATA, FENCE, ACK, PING, CARD, BYE = range(1, 11)
ADDRESS = struct.pack("<II", 0x4C4E0001, 2).ljust(424, b"\0")


def frame(kind, header=b"", payload=b"", number=0, flags=0):
    return struct.pack("<BBHIIII", kind, flags, len(header), len(payload), FIRST + number, FIRST, 0) + header + payload


def message(kind, number, payload=b"", length=0, offset=0, flags=0, port=1, body=b"", early=1):
    header = struct.pack("<HHIQIIQQ", kind, flags, 0, port, 0, 0, length, offset) + body
    return frame(DATA, header, payload, number, early)


def run(connection, data):
    return bytes([len(data) % 256, connection | len(data) // 256 * 2]) + data


half = message(1, 0, b"x" * 40, 40, flags=1)
inputs = [
    b"\0" + run(0, message(1, 1, b"b" * 20, 40, 20, early=0)) + run(1, message(1, 0, b"a" * 20, 40, flags=3)),
    b"\0" + run(0, half[:70]) + run(1, half) + run(0, half[70:]),
    b"\0" + run(0, message(1, 0, b"a" * 200, 200, flags=1, port=9)) + run(0, message(2, 1, length=99, body=bytes(40))),
    b"\0" + b"".join(run(0, message(kind, kind - 3)) for kind in range(3, 8)) + run(1, message(8, 5, body=bytes(248))),
    b"\0" + run(0, frame(FENCE, bytes(8))) + run(1, frame(PING) + frame(ACK) + frame(CARD, bytes(304)) + frame(BYE)),
    b"\1" + run(0, frame(HELLO, bytes(16))),
    b"\2" + run(0, frame(CHALLENGE, bytes(272))),
    b"\3" + run(0, frame(JOIN, struct.pack("<QQQII", 0, 1, 0, 0, 1) + ADDRESS)) + run(0, half),
    b"\4" + run(0, frame(WELCOME, bytes(256))) + run(0, half),
    b"\5" + ADDRESS,
    # Found by the fuzzer: a second frame of a message is still being placed when the first has finished that.
    b"\0" + run(0, message(1, 1, b"y" * 40, 40, flags=1)[:70]) + run(1, half),
]
for number, data in enumerate(inputs):
    pathlib.Path(sys.argv[1], f"first-{number}").write_bytes(data)
