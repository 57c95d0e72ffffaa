"""A request's signed files are in a folder of its name, beside site.toml."""

from splitaudit.cluster.fleet import Fleet
from splitaudit.reports.receipt_files import RECEIPT_FILE
from splitaudit_common.documents import parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.signing import Envelope

FOLDER = "erasures"
DRAFTS_FOLDER = "_drafts"  # No request's name starts with an underscore.
SECRET_FILE = "_secret"  # Requests' keys follow from it, and so does the salt of a list outside a request.


class RequestFolder:
    """Holds one request's receipt, and the records of the verifications that were made for it."""

    def __init__(self, fleet: Fleet, name: str) -> None:
        self.path = fleet.folder / FOLDER / name
        self.receipt = self.path / RECEIPT_FILE

    def verifications(self) -> list[Envelope]:
        """Returns the signed records, oldest first."""
        files = sorted(self.path.glob("verification-*.json"))
        return [parse(Envelope, file.read_bytes(), file, IntegrityError) for file in files]

    def file(self, verification: Envelope) -> None:
        last = max(self.path.glob("verification-*.json"), default=None)
        number = int(last.stem.split("-")[1]) + 1 if last else 1
        name = f"verification-{number:04}-{verification.digest()[:8]}.json"
        write_atomically(self.path / name, verification.to_json())
