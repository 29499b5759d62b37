"""Certificates for servers and channels. They are read and tried once, at start."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from draftwire.errors import StartupError


@dataclass(frozen=True)
class Tls:
    """One end's PEM files. A gRPC server with `ca_certs` demands a certificate of its clients."""

    certfile: Path | None = None
    keyfile: Path | None = None
    ca_certs: Path | None = None

    def __post_init__(self) -> None:
        """Given a bad file, gRPC only fails to bind or to connect, and names no cause."""
        self.server_context()

    def server_context(self) -> ssl.SSLContext:
        return self._load_into(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))

    def client_context(self) -> ssl.SSLContext:
        bare = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return self._load_into(bare if self.ca_certs else ssl.create_default_context())

    def server_credentials(self) -> grpc.ServerCredentials:
        identity = (_read(self.keyfile) or b"", _read(self.certfile) or b"")
        return grpc.ssl_server_credentials([identity], _read(self.ca_certs), bool(self.ca_certs))

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(
            *map(_read, (self.ca_certs, self.keyfile, self.certfile))
        )

    def _load_into(self, context: ssl.SSLContext) -> ssl.SSLContext:
        try:
            if self.certfile:
                context.load_cert_chain(self.certfile, self.keyfile, password="")
        except OSError as error:
            raise StartupError(
                f"{self.certfile} and {self.keyfile} are not a PEM certificate and its "
                f"unencrypted key: {error}"
            ) from error
        try:
            if self.ca_certs:
                context.load_verify_locations(self.ca_certs)
        except OSError as error:
            raise StartupError(f"{self.ca_certs} has no PEM certificate: {error}") from error
        return context


def _read(path: Path | None) -> bytes | None:
    return path.read_text("utf-8-sig", errors="replace").encode() if path else None
