"""`draftwire bench`: times a server, one request at a time or under load."""

from draftwire_cli.bench.command import bench

__all__ = ["bench"]
