"""A private certificate authority, and the TLS settings that trust it alone.

A folder holds ``ca.pem`` and ``ca.key``, and ``NAME.pem`` and ``NAME.key`` for each identity. A certificate names an
identity and no host, so it serves a worker wherever that runs, and also when it calls another worker.
"""

import os
import re
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gradsight.errors import GradsightError
from gradsight.storage import write_atomically

AUTHORITY = "ca"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_AUTHORITY_DAYS = 3650
Pair = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]


def check_name(name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.lower() == AUTHORITY:
        raise GradsightError(
            f"{name!r} is no name for an identity. Use letters, digits, '.', '_' and '-', and not 'ca'."
        )
    return name


def create_certificates(folder: str | Path, names: Iterable[str], days: int = 365) -> list[str]:
    """Give each name a certificate, making the authority if the folder has none. Nothing is overwritten.

    Returns the names that were new.
    """
    folder, names = Path(folder), [check_name(name) for name in dict.fromkeys(names)]
    if not 0 < days <= _AUTHORITY_DAYS:
        raise GradsightError(f"days must be from 1 to {_AUTHORITY_DAYS}, not {days}.")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        new = [name for name in names if not _exists(folder, name)]
        if not _exists(folder, AUTHORITY):
            if len(new) < len(names):
                raise GradsightError(f"{folder} has certificates but not their authority. Use an empty folder.")
            _write(folder, AUTHORITY, _issue(f"gradsight authority {os.urandom(8).hex()}", _AUTHORITY_DAYS, None))
        authority = _read_authority(folder) if new else None
        for name in new:
            _write(folder, name, _issue(name, days, authority))
    except (OSError, ValueError) as error:
        raise GradsightError(f"Cannot make certificates in {folder}: {error}") from error
    return new


def _exists(folder: Path, name: str) -> bool:
    return (folder / f"{name}.pem").exists() or (folder / f"{name}.key").exists()


def _read_authority(folder: Path) -> Pair:
    key = serialization.load_pem_private_key((folder / f"{AUTHORITY}.key").read_bytes(), None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the authority's key was not made by gradsight")
    return x509.load_pem_x509_certificate((folder / f"{AUTHORITY}.pem").read_bytes()), key


def _issue(name: str, days: int, authority: Pair | None) -> Pair:
    key, now, signs = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), authority is None
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (subject, key) if authority is None else (authority[0].subject, authority[1])
    usage = x509.KeyUsage(True, False, False, False, False, signs, signs, False, False)
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if not signs:
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = builder.add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
    return builder.sign(signer, hashes.SHA256()), key


def _write(folder: Path, name: str, pair: Pair) -> None:
    certificate, key = pair
    pem = serialization.Encoding.PEM
    # Created with its mode, so that the key is never readable by others, even for a moment.
    with open(os.open(folder / f"{name}.key", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    write_atomically(folder / f"{name}.pem", certificate.public_bytes(pem))


def tls_context(folder: str | Path, name: str, serving: bool) -> ssl.SSLContext:
    """Prove to be `name`, and require the other side to have a certificate from the same authority."""
    files = [Path(folder) / file for file in (f"{AUTHORITY}.pem", f"{check_name(name)}.pem", f"{name}.key")]
    for file in files:
        if not file.is_file():
            raise GradsightError(f"{file} is missing. Make it with: gradsight certs {folder} {name}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # the identity is checked in its place
    context.verify_mode = ssl.CERT_REQUIRED
    if serving:
        context.num_tickets = 0  # every connection shows its certificate
    try:
        context.load_verify_locations(files[0])
        context.load_cert_chain(files[1], files[2], password="")
    except OSError as error:
        raise GradsightError(f"Cannot use the certificate of {name!r} in {folder}: {error}") from error
    return context


def peer_name(connection: ssl.SSLSocket) -> str:
    """The identity that the other side has proved."""
    subject: tuple = (connection.getpeercert() or {}).get("subject", ())  # type: ignore[assignment]
    return next((value for part in subject for key, value in part if key == "commonName"), "")
