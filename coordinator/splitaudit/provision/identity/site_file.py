"""The coordinator's folder as the site's authority: its CA, and its list of edges."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from splitaudit.cluster.config import CA_KEY_FILE, SiteConfig, site_file
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text, write_atomically
from splitaudit_common.identity.certificates import Authority
from splitaudit_common.identity.keyring import read_certificate, read_key


def authority_of(site: Path) -> Authority:
    ca, key_file = read_toml(SiteConfig, site_file(site)).tls.ca, site_file(site).parent / CA_KEY_FILE
    authority = Authority(read_key(key_file), read_certificate(ca))
    if authority.key.public_key() != authority.certificate.public_key():
        raise InputError(f"{key_file} is not the key of {ca}")
    return authority


@contextmanager
def editing(site: Path) -> Iterator[Any]:
    """site.toml, whose comments and order are kept."""
    import tomlkit  # which an edge's light install lacks

    path = site_file(site).resolve()
    document = tomlkit.parse(read_text(path))
    yield document
    write_atomically(path, tomlkit.dumps(document), path.stat().st_mode & 0o777)
