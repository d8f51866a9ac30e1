"""The extension module for batched socket I/O, bound to the copy of libzmq that pyzmq has loaded."""

import ctypes
import inspect

import zmq.backend

from fewsight.transport._zmq_batch import Publisher, load_libzmq, receive_batch, send_batch

__all__ = ["Publisher", "receive_batch", "send_batch"]

# A lookup in pyzmq's own extension module also searches the libraries that it links against.
_pyzmq_library = ctypes.CDLL(inspect.getfile(zmq.backend.Socket))
load_libzmq(lambda name: ctypes.cast(_pyzmq_library[name], ctypes.c_void_p).value)
