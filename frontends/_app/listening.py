"""Turns the flags that say how to listen into hypercorn's configuration, at start-up."""

import logging
import os
import ssl

import msgspec
from hypercorn.config import Config, Sockets

from engine import Settings, StartupError
from frontends._server.listener import listen

log = logging.getLogger("foveal")


class ListenOptions(msgspec.Struct, frozen=True):
    """Holds the flags that say how to listen. They are no settings, as hypercorn has its own."""

    host: str
    port: int
    root_path: str
    ssl_certfile: str | None
    ssl_keyfile: str | None
    ssl_ca_certs: str | None
    ssl_cert_reqs: int
    ssl_ciphers: str | None


def _configure_tls(config: Config, options: ListenOptions) -> None:
    """Set up TLS, if it is asked for.

    The files are read now, as hypercorn would only fail on them while the model loads.
    """
    if options.ssl_certfile is None:
        if (
            options.ssl_keyfile
            or options.ssl_ca_certs
            or options.ssl_cert_reqs
            or options.ssl_ciphers
        ):
            raise StartupError("ssl_certfile: the other --ssl flags need it")
        return
    if options.ssl_cert_reqs and not options.ssl_ca_certs:
        raise StartupError("ssl_ca_certs: it is needed to check clients' certificates")
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        path = getattr(options, name)
        if path is not None and not os.access(path, os.R_OK):
            # The value is not quoted, as it may be the key itself in place of its path.
            raise StartupError(f"{name}: there is no such file, or it cannot be read")
    config.certfile = options.ssl_certfile
    config.keyfile = options.ssl_keyfile or options.ssl_certfile
    config.ca_certs = options.ssl_ca_certs
    config.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    config.ciphers = options.ssl_ciphers or config.ciphers
    config.keyfile_password = ""  # Otherwise OpenSSL would wait for one from the terminal.
    config.ssl_handshake_timeout = 10
    try:
        config.create_ssl_context()
    except OSError as error:
        raise StartupError(
            f"ssl_certfile: TLS needs a PEM certificate and its key, with no password ({error})"
        ) from None


def public_config(options: ListenOptions, settings: Settings) -> Config:
    """Return the configuration of the port that clients use, which is then already bound."""
    config = _config(options.root_path)
    _configure_tls(config, options)
    if config.ssl_enabled and settings.grpc_port:
        log.warning("TLS covers the HTTP port only, and not grpc_port")
    # The port is bound before the model loads, so that one in use is reported at once.
    listener = listen(options.host, options.port)
    config.bind = [f"fd://{listener.detach()}"]
    return config


def socket_config(socket_path: str, root_path: str) -> Config:
    """Return the configuration of the Unix socket on which a replica listens to its parent."""
    config = _config(root_path)
    config.bind = [f"unix:{socket_path}"]
    config.errorlog = logging.getLogger("foveal.hypercorn")
    config.errorlog.setLevel(logging.WARNING)  # The socket's path is of no use to a reader.
    return config


class _Config(Config):
    def create_sockets(self) -> Sockets:
        """Keep the listeners from child processes, which would hold the port after this one."""
        sockets = super().create_sockets()
        for listener in (*sockets.secure_sockets, *sockets.insecure_sockets):
            listener.set_inheritable(False)
        return sockets


def _config(root_path: str) -> Config:
    config = _Config()
    config.backlog = 4096  # At the default of 100, a burst of connections waits a second.
    config.keep_alive_timeout = 10  # This is longer than OpenAI's client keeps an idle connection.
    config.keep_alive_max_requests = 2**62  # On HTTP/2, the limit would cut running streams off.
    config.errorlog = logging.getLogger("foveal")
    config.root_path = f"/{root_path.strip('/')}"
    return config
