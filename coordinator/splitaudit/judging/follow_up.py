"""A follow-up adds to a receipt what became of the originals. It says nothing new about any model."""

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.questions import Participants
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.answers import Accounted
from splitaudit_common.evidence.questions import Account, Forget


def ask_about_originals(
    evidence: Evidence, roll: Participants, name: str, forget: Forget
) -> dict[str, Accounted]:
    """Returns what each edge says that it still holds of a closed request's data."""
    asked = [(edge, Account(erasure=name, rosters=())) for edge in roll.edges]
    accounts = dict(zip(roll.edges, evidence.ask(asked, Accounted), strict=True))
    for edge, account in accounts.items():
        # An account of another request with the same name, or from before the purge, must not count.
        if account.forget != forget or account.cached or not account.purged:
            raise IntegrityError(f"{edge} does not confirm that it has purged the data of {name}")
    return accounts
