import errno
import socket

import pytest

from fewsight.core.errors import FewsightError
from fewsight.server.subprocess import reserve_ports
from fewsight.transport.addresses import FrameEndpoint, is_loopback_address


@pytest.mark.parametrize(
    "text", ["tcp://127.0.0.1:1", "sub:tcp://127.0.0.1:1", "push+bind:tcp://127.0.0.1:1", "sub+bind:5555"]
)
def test_frame_endpoint_invalid_text_raises_with_syntax(text):
    with pytest.raises(FewsightError, match=r"KIND\+MODE"):
        FrameEndpoint.parse(text)


@pytest.mark.parametrize("address", ["tcp://127.0.0.2:1", "tcp://[::1]:1", "tcp://localhost:1", "ipc:///run/a"])
def test_is_loopback_address_local_address_is_true(address):
    assert is_loopback_address(address)


@pytest.mark.parametrize("address", ["tcp://*:1", "tcp://[::]:1", "tcp://eth0:1", "tcp://127.0.0.1:2;10.0.0.1:1"])
def test_is_loopback_address_external_address_is_false(address):
    assert not is_loopback_address(address)


def test_reserve_ports_port_stays_bound_and_server_can_restart():
    address = ("127.0.0.1", *reserve_ports(1))
    for _ in range(2):
        with socket.create_server(address), socket.create_connection(address):
            pass
        with socket.socket() as client, socket.socket() as other_server:
            assert client.connect_ex(address) == errno.ECONNREFUSED
            with pytest.raises(OSError, match="in use"):
                other_server.bind(address)
