"""The listening socket."""

import socket

import pytest

import turbo
from turbo.serve.listener import listen, reserve_port


def test_a_restarted_server_gets_its_port_back_and_keeps_it_while_it_loads():
    with reserve_port("127.0.0.1", 0) as first:
        listen(first)
        address = first.getsockname()
        with socket.create_connection(address):
            first.accept()[0].close()  # which leaves the port in TIME_WAIT
    with reserve_port(*address) as second:
        with pytest.raises(turbo.Error, match="already in use"):
            reserve_port(*address)
        listen(second)
        socket.create_connection(address).close()
