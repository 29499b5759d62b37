import re

import pytest

from draftwire import Client

pytestmark = pytest.mark.slow

DATED = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d gateway INFO "


@pytest.mark.parametrize(("flags", "count"), [([], 1), (["--disable-log-requests"], 0)])
def test_a_gateway_logs_a_dated_line_for_each_request(start, target, flags, count):
    ports = "--port=0", "--grpc-port=0"
    gateway = start("gateway", f"--target-address={target.address}", *ports, *flags)
    with Client(gateway.address) as client:
        client.generate("fox", max_tokens=2).wait()
    gateway.terminate()
    assert gateway.wait(30) == 0
    assert len(re.findall(DATED + "request ", gateway.log, re.M)) == count
