"""Reading and checking certificates and tokens. What nobody could connect with is refused."""

import hashlib
import re
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, PublicKeyAlgorithmOID

from advantaged.server.settings import Settings, StartupError
from advantaged.wire.protocol import is_token, tokens_in

_NOT_A_PAIR = "--tls-cert and --tls-key are not a PEM certificate and its unencrypted key"


class Tls(NamedTuple):
    key: bytes
    chain: bytes
    client_ca: bytes | None


def read_tls(settings: Settings) -> Tls | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    tls = Tls(
        _read("--tls-key", key),
        _read("--tls-cert", cert),
        _read("--tls-client-ca", client_ca) if client_ca else None,
    )
    _check_chain(tls.chain, tls.key)
    if tls.client_ca is not None:
        _check_authorities(tls.client_ca)
    return tls


def read_tokens(settings: Settings) -> frozenset[bytes] | None:
    """The tokens' digests: None if none is required, and empty if all are commented out."""
    if settings.token_file and settings.token is not None:
        raise StartupError("set --token-file or ADVANTAGED_TOKEN, not both")
    if settings.token_file:
        source = "--token-file"
        text = _read(source, settings.token_file).decode("utf-8-sig", errors="replace")
    elif settings.token is not None:
        source, text = "ADVANTAGED_TOKEN", settings.token
    else:
        return None
    tokens = tokens_in(text)
    if not text.strip() or not all(map(is_token, tokens)):
        raise StartupError(f"{source} must hold one token a line, in ASCII with no spaces")
    return frozenset(map(digest, tokens))


def digest(token: str) -> bytes:
    """Tokens are compared as digests, so that the timing shows nothing of them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _read(flag: str, path: Path) -> bytes:
    # The path stays out of the message: it may be a secret pasted in the wrong place.
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read the file given as {flag}: {error.strerror}") from None


def _check_chain(pem: bytes, key: bytes) -> None:
    try:
        chain = x509.load_pem_x509_certificates(pem)
        public_key, extensions = chain[0].public_key(), chain[0].extensions
        if public_key != _public_half(key):
            raise StartupError(_NOT_A_PAIR)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise StartupError(_NOT_A_PAIR) from None

    # gRPC's TLS library loads other keys too, and then fails every handshake.
    if isinstance(public_key, ec.EllipticCurvePublicKey):
        kind = re.sub(r"secp(\d+)r1", r"P-\1", public_key.curve.name)
        usable = isinstance(public_key.curve, ec.SECP256R1 | ec.SECP384R1)
    else:
        kind = type(public_key).__name__.removesuffix("PublicKey").replace("RSA", "RSA-PSS")
        usable = chain[0].public_key_algorithm_oid == PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5
    if not usable:
        raise StartupError(
            f"--tls-cert has a key of type {kind}, which gRPC cannot use; "
            "issue one with RSA, P-256 or P-384"
        )

    for usage in (extension.value for extension in extensions):
        if (
            isinstance(usage, x509.ExtendedKeyUsage)
            and ExtendedKeyUsageOID.SERVER_AUTH not in usage
        ):
            raise StartupError("--tls-cert is not for servers: its key usages lack serverAuth")
    # Further up the chain, a client may know a way around a certificate that has expired.
    for name, certificate in zip(("--tls-cert", "the issuer in --tls-cert"), chain, strict=False):
        if problem := _out_of_date(certificate):
            raise StartupError(f"{name} {problem}")


def _check_authorities(pem: bytes) -> None:
    try:
        problems = [*map(_out_of_date, x509.load_pem_x509_certificates(pem))]
    except ValueError:
        raise StartupError("--tls-client-ca holds no PEM certificate") from None
    if all(problems):
        raise StartupError(f"--tls-client-ca {problems[0]}")


def _out_of_date(certificate: x509.Certificate) -> str | None:
    now = datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%F %T} UTC"
    if now < certificate.not_valid_before_utc:
        return f"is not valid before {certificate.not_valid_before_utc:%F %T} UTC"
    return None


@lru_cache(1)  # Loading an RSA key is slow, and the files are read again and again.
def _public_half(key: bytes) -> object:
    return load_pem_private_key(key, None).public_key()
