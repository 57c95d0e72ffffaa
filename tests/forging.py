import base64
import json

from splitaudit.reports.checking import check_content
from splitaudit.reports.record import PAYLOAD_TYPE
from splitaudit_common.config import Credentials
from splitaudit_common.evidence.answers import TESTIMONY_TYPE
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.identity.signing import sign


def payload_of(envelope):
    return json.loads(base64.b64decode(envelope["payload"]))


class Forger:
    """Edits a genuine record, and signs it again with the site's real keys."""

    def __init__(self, site_folder, out, name="record.json"):
        self._folder = site_folder
        self.statement = payload_of(json.loads((out / name).read_text()))
        self.predicate = self.statement["predicate"]
        self.testimonies = self.predicate.get("visits", [self.predicate])[-1]["testimonies"]
        self.ca = self._keyring("coordinator").ca

    def _keyring(self, name):
        folder = self._folder if name == "coordinator" else self._folder / name
        return Keyring.read(
            Credentials(ca=folder / "ca.pem", certificate=folder / "cert.pem", key=folder / "key.pem")
        )

    def find(self, node, kind):
        for signed in self.testimonies:
            testimony = payload_of(signed["envelope"])
            if testimony["node"] == node and any(
                fact["question"]["kind"] == kind for fact in testimony["facts"]
            ):
                return signed
        raise LookupError(kind)

    def edited(self, signed, edit):
        testimony = payload_of(signed["envelope"])
        edit(testimony)
        return json.dumps(testimony).encode()

    def resign(self, signed, signer, edit=lambda _: None, payload_type=TESTIMONY_TYPE):
        signed.update(sign(self._keyring(signer), payload_type, self.edited(signed, edit)).model_dump())

    def signed(self, signer="coordinator", payload_type=PAYLOAD_TYPE):
        keyring = self._keyring(signer)
        if signer != "coordinator":
            self.predicate["coordinator"] = sign(keyring, "", b"").certificate
        return sign(keyring, payload_type, json.dumps(self.statement).encode()).envelope.to_json()

    def check(self, **how):
        return check_content(self.signed(**how), self.ca)

    def problem(self, **how):
        return self.check(**how).problem
