"""Everything that depends on vLLM's version or on its private names. Start here to port kvconn.

    version     which vLLM is installed, and the check that it suits kvconn
    features    what is turned off or refused on an older vLLM
    fields      fields that some version lacks, or has under another name
    groups      the cache's groups in one form
    private     functions that use a private name of vLLM's, or behaviour that it does not document
    hooks       the methods of vLLM's that kvconn wraps, where vLLM offers no hook
    outputs     seeing the outputs of vLLM's steps and adding to them, for the first token
    steps       shortcuts in a decoder's steps: fewer sleeps, and fewer searches of the cache
    server      the way into the HTTP server's requests and shutdown
    responses   the status of an aborted answer of the Responses API
    flags       the flags of the installed `vllm serve`
    offloading  the warning that vLLM has replaced kvconn with its offloading connector
    protocols   what kvconn uses of each object that vLLM hands it

The adapter reaches the names of most as `compat.NAME`. It imports vLLM's public names where it
uses them. `load_connector` imports the whole adapter, and so reports a name that is gone. To drop
a version, search for the calls of `older_than`.

The plugin and `kvconn doctor` import this package, and must work with any vLLM or with none. So it
imports neither vLLM nor torch until a function is called.
"""

from kvconn.engines.vllm.compat.features import *  # noqa: F403
from kvconn.engines.vllm.compat.fields import *  # noqa: F403
from kvconn.engines.vllm.compat.groups import *  # noqa: F403
from kvconn.engines.vllm.compat.hooks import *  # noqa: F403
from kvconn.engines.vllm.compat.outputs import *  # noqa: F403
from kvconn.engines.vllm.compat.private import *  # noqa: F403
from kvconn.engines.vllm.compat.protocols import *  # noqa: F403
from kvconn.engines.vllm.compat.steps import *  # noqa: F403
from kvconn.engines.vllm.compat.version import *  # noqa: F403
