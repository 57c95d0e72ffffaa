"""Makes quotes from a TPM 2.0 with tpm2-tools, and checks them without any TPM."""

import hashlib
import shutil
import struct
import subprocess
import tempfile
import threading
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from splitaudit_common.config import NodeConfig
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.certificates import Holder, certificate_pem, holder_of
from splitaudit_common.identity.keyring import Keyring, read_certificate
from splitaudit_common.identity.signing import Quote, Signed, check_signature, decode, encode
from splitaudit_common.identity.trust import Trusted

# With `noda`, unclean restarts cannot lock the key. With `restricted`, the key signs only what the TPM itself
# made.
_ATTRIBUTES = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|sign|noda"
_PCRS = "sha256:0,1,2,3,4,5,6,7"
_QUOTE_HEADER = bytes.fromhex("ff544347" + "8018")  # These are TPM_GENERATED_VALUE and TPM_ST_ATTEST_QUOTE.


def certificate_path(config: NodeConfig) -> Path:
    return config.tls.certificate.with_name("tpm.pem")


class Tpm:
    """Countersigns a node's answers with the attestation key of its TPM."""

    def __init__(self, tcti: str, certificate: x509.Certificate | None = None) -> None:
        if shutil.which("tpm2_quote") is None:
            raise InputError("attestation by TPM needs tpm2-tools: apt install tpm2-tools")
        self._tcti, self._certificate = tcti, certificate
        self._lock = threading.Lock()

    @classmethod
    def of_node(cls, config: NodeConfig, keyring: Keyring) -> "Tpm":
        assert config.tpm is not None
        path = certificate_path(config)
        if not path.exists():
            raise InputError(f"there is no {path}. Enrol the TPM's key first: see `splitaudit tpm --help`.")
        tpm = cls(config.tpm.tcti, certificate := read_certificate(path))
        if certificate.public_key() != tpm.public_key() or holder_of(certificate).name != keyring.holder.name:
            raise InputError(f"{path} was not enrolled for this node and the TPM at {config.tpm.tcti}")
        return tpm

    def _with_key(self, tool: list[str], *outputs: str) -> list[bytes]:
        """Runs a tool with the attestation key, and returns the contents of the files named in `outputs`.

        The key is derived anew from the TPM's seed each time, so it takes no persistent slot.
        """
        create = ["tpm2_createprimary", "-C", "e", "-G", "ecc256:ecdsa-sha256:null", "-g", "sha256"]
        # With no resource manager in between, as on swtpm, loaded keys must be flushed by hand.
        flush = ["tpm2_flushcontext", "-t"]
        with self._lock, tempfile.TemporaryDirectory() as folder:
            for command in ([*create, "-a", _ATTRIBUTES, "-c", "key"], flush, [*tool, "-c", "key"], flush):
                try:
                    subprocess.run(
                        [*command, "-T", self._tcti], cwd=folder, capture_output=True, check=True, timeout=30
                    )
                except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                    reason = (error.stderr or b"no answer").decode(errors="replace").strip().splitlines()[-1]
                    raise NodeError(f"the TPM at {self._tcti} failed in {command[0]}: {reason}") from error
            return [(Path(folder) / name).read_bytes() for name in outputs]

    def public_key(self) -> ec.EllipticCurvePublicKey:
        [pem] = self._with_key(["tpm2_readpublic", "-f", "pem", "-o", "public"], "public")
        key = serialization.load_pem_public_key(pem)
        assert isinstance(key, ec.EllipticCurvePublicKey)
        return key

    def renew(self, certificate: x509.Certificate, path: Path) -> None:
        old = self._certificate
        if not old or (old.subject, old.public_key()) != (certificate.subject, certificate.public_key()):
            raise InputError("the new certificate is for another node or another TPM")
        write_atomically(path, certificate_pem(certificate))
        self._certificate = certificate

    def countersign(self, signed: Signed) -> Signed:
        """Quotes the digest of the payload, which holds the measurement and the nonce."""
        assert self._certificate is not None
        digest = hashlib.sha256(decode(signed.envelope.payload)).hexdigest()
        tool = ["tpm2_quote", "-l", _PCRS, "-q", digest, "-g", "sha256", "-f", "plain", "-m", "m", "-s", "s"]
        message, signature = self._with_key(tool, "m", "s")
        certificate = certificate_pem(self._certificate).decode()
        quote = Quote(message=encode(message), signature=encode(signature), certificate=certificate)
        return signed.model_copy(update={"quote": quote})


def check_quote(quote: Quote, payload: bytes, node: Holder, ca: Trusted, moment: datetime) -> None:
    message = decode(quote.message)
    holder = holder_of(check_signature(quote.certificate, decode(quote.signature), message, ca, moment))
    # Stops a quote from another node's TPM, and one that a software key made up.
    if holder != Holder(node.name, node.role, tpm=True):
        raise IntegrityError(f"the quote of {node.name} was not signed by the TPM that is enrolled for it")
    # Stops signed data that is no quote (CVE-2024-29038).
    if not message.startswith(_QUOTE_HEADER) or len(message) < 8:
        raise IntegrityError(f"what the TPM of {node.name} signed is not a quote")
    (name_size,) = struct.unpack_from(">H", message, len(_QUOTE_HEADER))
    # Stops a replayed quote: the payload holds the nonce.
    if not message[8 + name_size :].startswith(struct.pack(">H", 32) + hashlib.sha256(payload).digest()):
        raise IntegrityError(f"the quote of {node.name} covers another measurement or nonce")
