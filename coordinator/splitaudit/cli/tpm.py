"""`splitaudit tpm`: enrolling a node's TPM."""

from pathlib import Path
from typing import Annotated

import typer

from splitaudit.cli.nodes import Config
from splitaudit.cli.options import SiteFile
from splitaudit.cli.terminal import say

app = typer.Typer(
    help="Enrol a node's TPM: `key` on the node, then `enrol` on the coordinator.", no_args_is_help=True
)
Written = Annotated[Path, typer.Option(metavar="FILE")]


@app.command()
def key(config: Config, out: Written) -> None:
    """Write the public attestation key of the TPM that node.toml names."""
    from splitaudit.provision.identity.enrolling import write_tpm_key

    write_tpm_key(config, out)
    say(f"Wrote {out}. Take it to the coordinator, for `splitaudit tpm enrol`.")


@app.command()
def enrol(node: str, public_key: Path, site: SiteFile, out: Written) -> None:
    """Certify a key as that of a node's TPM. Make sure that it really came from that TPM."""
    from splitaudit.provision.identity.enrolling import enrol_tpm

    enrol_tpm(site, node, public_key, out)
    say(f"Wrote {out}. Put it beside the certificate of {node} as tpm.pem, and restart that node.")
