"""A party's keys, the card that shows their public halves, and the server's certificate."""

import ipaddress
import re
import unicodedata
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from pydantic import AfterValidator, ValidationError

from fedweave.core.files import write_bytes
from fedweave.core.settings import Settings
from fedweave.core.text import text_of
from fedweave.privacy.secure.terms import PublicKey
from fedweave.privacy.secure.wire import Keys, digest
from fedweave.runs.explaining import explain

CARD, NODE_KEY, KEYS = "card.json", "node.key", "keys"
CERTIFICATE, CERTIFICATE_KEY = "tls.crt", "tls.key"
LOOPBACK = "127.0.0.1"

_SECRET = "secret.key"
_LONGEST_NAME, _LARGEST_CARD = 100, 1 << 16
_VALID_FOR = timedelta(days=5 * 365)


def checked_name(name: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if not (name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise ValueError(f"a name takes 1 to {_LONGEST_NAME} printable characters, not {name!r:.200}")
    return name


def folder_name(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower()).strip("-") or digest(name.encode()).hex()[:8]


class Card(Settings):
    name: Annotated[str, AfterValidator(checked_name)]
    node: str
    """The key with which its SuperNode signs in."""
    public: PublicKey
    """Its keys for sums."""

    @property
    def fingerprint(self) -> str:
        return digest(self.model_dump_json().encode()).hex()[:32]


def make_keys(name: str, folder: Path) -> Card:
    node, keys = ec.generate_private_key(ec.SECP384R1()), Keys.generate()
    signs_in = node.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    card = Card(name=checked_name(name), node=signs_in, public=keys.public.hex())
    if any((folder / file).exists() for file in (CARD, NODE_KEY, _SECRET)):
        raise ValueError(f"{folder} already holds keys, which are never overwritten")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    write_bytes(folder / NODE_KEY, node.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()), True)
    write_bytes(folder / _SECRET, b"".join(each.private_bytes_raw() for each in keys), True)
    write_bytes(folder / CARD, card.model_dump_json(indent=2).encode())
    return card


def read_card(path: Path) -> Card:
    """From the file, or from the folder of keys that holds it."""
    file = path / CARD if path.is_dir() else path
    if not (file.is_file() and file.stat().st_size < _LARGEST_CARD):
        raise ValueError(f"{file} is no card; `fedweave deploy keys` writes one")
    try:
        return Card.model_validate_json(text_of(file.read_bytes()))
    except ValidationError as error:
        raise ValueError(f"{file} is no whole card: {explain(error)}") from None


def read_keys(folder: Path) -> Keys:
    for file in (folder / _SECRET, folder / NODE_KEY):
        if not file.is_file():
            raise ValueError(f"there is no key {file}; name the folder of your keys with --keys")
        file.chmod(0o600)  # copying a folder to another machine often loses that
    secret = (folder / _SECRET).read_bytes()
    return Keys(Ed25519PrivateKey.from_private_bytes(secret[:32]), X25519PrivateKey.from_private_bytes(secret[32:]))


class Certificate(NamedTuple):
    authority: bytes
    chain: bytes
    key: bytes


def make_certificate(host: str) -> Certificate:
    """The authority's key is thrown away, so it vouches for this one server and never for another."""
    of_authority, own, now = *(ec.generate_private_key(ec.SECP256R1()) for _ in range(2)), datetime.now(UTC)

    def issue(name: str, key: ec.EllipticCurvePrivateKey, *extensions: tuple[x509.ExtensionType, bool]) -> bytes:
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN=fedweave {each}") for each in ("authority", name))
        dates = now - timedelta(days=1), now + _VALID_FOR
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *dates)
        for extension, is_critical in (
            *extensions,
            (x509.BasicConstraints(key is of_authority, None), True),
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(of_authority.public_key()), False),
        ):
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(of_authority, hashes.SHA256()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    names = x509.SubjectAlternativeName([_general_name(each) for each in dict.fromkeys((host, LOOPBACK))])
    return Certificate(
        issue("authority", of_authority, (signs_certificates, True)),
        issue("server", own, (names, False)),
        own.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
