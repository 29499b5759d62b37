"""Certificates for servers and channels. They are read and validated once, at startup."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from draftwire.errors import StartupError


@dataclass(frozen=True)
class Tls:
    """One end's PEM files. A gRPC server with `ca_certs` demands a certificate of its clients."""

    certfile: Path | None = None
    keyfile: Path | None = None
    ca_certs: Path | None = None
    _pems: dict[Path | None, bytes] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        """Given a bad file, gRPC only fails to bind or to connect, and names no cause."""
        self.server_context()
        for path in filter(None, (self.certfile, self.keyfile, self.ca_certs)):
            self._pems[path] = path.read_text("utf-8-sig", errors="replace").encode()

    def server_context(self) -> ssl.SSLContext:
        return self._load_into(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))

    def client_context(self) -> ssl.SSLContext:
        bare = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return self._load_into(bare if self.ca_certs else ssl.create_default_context())

    def server_credentials(self) -> grpc.ServerCredentials:
        identity = self._pems[self.keyfile], self._pems[self.certfile]
        authority = self._pems.get(self.ca_certs)
        return grpc.ssl_server_credentials([identity], authority, bool(authority))

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(
            *map(self._pems.get, (self.ca_certs, self.keyfile, self.certfile))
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
