"""A CA that lasts for one run of the tests."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def write_certificates(folder, domain):
    """Writes ca.pem, and cert.pem with key.pem for the names below `domain` and for 127.0.0.1."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.now(UTC), timedelta(days=1)

    def certify(file, subject, public_key, *extensions):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
            public_key=public_key,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - day,
            not_valid_after=now + day,
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(public_key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            *extensions,
        ):
            is_critical = isinstance(extension, x509.BasicConstraints)
            builder = builder.add_extension(extension, is_critical)
        signed = builder.sign(ca_key, hashes.SHA256())
        (folder / file).write_bytes(signed.public_bytes(PEM))

    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    is_ca = x509.BasicConstraints(ca=True, path_length=0)
    certify("ca.pem", "ca", ca_key.public_key(), is_ca, signs_certificates)
    names = [x509.DNSName(f"*.{domain}"), x509.IPAddress(ip_address("127.0.0.1"))]
    certify("cert.pem", "server", key.public_key(), x509.SubjectAlternativeName(names))
    form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(key.private_bytes(PEM, *form))
