"""Usage: modules.py ORDER FOLDER. Loads and calls a serial module and a real one, as an interpreter's imports do."""
import ctypes
import os
import sys

order, folder = sys.argv[1:]
for step in order:
    if step == "S":
        serial = ctypes.CDLL(f"{folder}/libserial-module.so")
    elif step == "R":
        real = ctypes.CDLL(f"{folder}/libreal-module.so")
    elif step == "s":
        os.write(1, f"serial module: {serial.start()}, rank {serial.own_rank()}\n".encode())
    else:
        real.start()
        os.write(1, f"real module: sum {real.sum()}\n".encode())
sys.exit(real.stop())
