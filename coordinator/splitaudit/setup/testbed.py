"""A throwaway site: real edge and server processes on loopback, with mutual TLS."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from splitaudit.api import Site
from splitaudit.setup.launching import running
from splitaudit.setup.options import Setup
from splitaudit.setup.provisioning import init
from splitaudit.site.fleet import Progress

logger = logging.getLogger("splitaudit.notes")


@contextmanager
def testbed(setup: Setup, progress: Progress | None = None) -> Iterator[Site]:
    """The site serves `setup.checkpoint`. Its keys, states and decoded data are deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="splitaudit-") as folder:
        created = init(folder, setup, portable=False)
        for note in created.notes:
            logger.warning(note)
        with Site(created.site, progress, setup.checkpoint_key) as site, running(site.fleet):
            yield site
