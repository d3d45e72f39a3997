"""Throwaway certificates."""

import datetime
import ipaddress
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def issue(directory, label, issuer=None, key=None, days=(-1, 1), usages=None):
    """Write `label`.pem and `label`_key.pem, valid between these days from now."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, label)])
    issuer_name, issuer_key = issuer or (name, key)
    dates = [datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=n) for n in days]
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    builder = (
        x509.CertificateBuilder(
            issuer_name, name, key.public_key(), x509.random_serial_number(), *dates
        )
        .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    )
    if usages:
        builder = builder.add_extension(x509.ExtendedKeyUsage(usages), critical=False)
    certificate = builder.sign(issuer_key, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (directory / f"{label}.pem").write_bytes(certificate.public_bytes(pem))
    (directory / f"{label}_key.pem").write_bytes(
        key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    )
    return name, key


def make_certificates(directory):
    """Paths: `ca` signs `server` and `client`, `other_ca` signs `stranger`; each has a `_key`.

    All are valid for localhost and 127.0.0.1.
    """
    authority = issue(directory, "ca")
    issue(directory, "server", authority)
    issue(directory, "client", authority)
    issue(directory, "stranger", issue(directory, "other_ca"))
    return SimpleNamespace(**{path.stem: path for path in directory.glob("*.pem")})
