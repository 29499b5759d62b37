import socket

import pytest

from draftwire.errors import StartupError
from draftwire.rpc import listen
from tests.support.processes import free_port


def hold(address, port, **options):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    if family == socket.AF_INET6 and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    return socket.create_server((address, port), family=family, **options)


@pytest.mark.parametrize("holder", ["127.0.0.1", "0.0.0.0", "::1", "::"])
@pytest.mark.parametrize("reuse_port", [False, True])
def test_a_port_is_busy_wherever_a_client_could_reach_its_holder(holder, reuse_port):
    port = free_port()
    with hold(holder, port, reuse_port=reuse_port):
        for host in ("127.0.0.1", "localhost", "0.0.0.0", "::1", "::"):
            with pytest.raises(StartupError, match=f":{port}: Address already in use"):
                listen(host, port)


def test_another_address_may_have_the_same_port():
    port = free_port()
    with hold("127.0.0.2", port), listen("127.0.0.1", port) as ours:
        assert ours.getsockname() == ("127.0.0.1", port)
