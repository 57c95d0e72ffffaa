"""Does once, in the process from which a rig's programs are forked, what each would do as it starts."""

import gc

import onnxruntime  # noqa: F401
import scipy.optimize  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch.fx.experimental.symbolic_shapes  # noqa: F401 (The first backward pass would import it.)

import splitaudit.api
import splitaudit.cli.main
import splitaudit.provision.launching
import splitaudit.reports.page
import splitaudit.service.web_server  # noqa: F401
import splitaudit_common.runtimes.exporting
import splitaudit_common.runtimes.torch_runtime  # noqa: F401
import splitaudit_server.archive
import splitaudit_server.compute
import splitaudit_server.process
import splitaudit_server.registry
import splitaudit_server.relay
import splitaudit_server.replication  # noqa: F401
from splitaudit_common.documents import Document
from splitaudit_common.node.heap import keep_large_blocks


def _build(document):
    document.model_rebuild()
    for subclass in document.__subclasses__():
        _build(subclass)


# A program's first thread would otherwise get an arena of its own, which faults its pages in at each batch.
keep_large_blocks()
_build(Document)
gc.freeze()  # Otherwise a child's first collection touches, and so copies, every page of its parent.
