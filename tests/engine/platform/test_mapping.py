"""Memory that is mapped straight from the kernel."""

import psutil

from draftwire_engine.platform.mapping import map_layers


def test_a_caches_first_token_takes_no_huge_page_for_each_layer():
    cache = map_layers(64, 9_000_000).view(64, -1).numpy()
    before = psutil.Process().memory_info().rss
    cache[:, 0] = 1
    assert psutil.Process().memory_info().rss - before < 16 << 20
