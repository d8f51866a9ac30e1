"""The cheapest possible server: it replies to each frame with the frame's header.

python echo_loop.py FRAMES_ADDRESS RESULTS_ADDRESS
"""

import sys

import zmq


def main(frames_address, results_address):
    context = zmq.Context()
    frame_socket, result_socket = context.socket(zmq.PULL), context.socket(zmq.PUB)
    frame_socket.bind(frames_address)
    result_socket.bind(results_address)
    print("ready", flush=True)
    while True:
        camera, header, _ = frame_socket.recv_multipart()
        result_socket.send_multipart([b"result/" + camera, header])


if __name__ == "__main__":
    main(*sys.argv[1:])
