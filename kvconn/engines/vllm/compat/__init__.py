"""Everything that depends on vLLM's version or on its private names. Start here to port kvconn.

    version     the check that the installed vLLM suits kvconn
    private     functions that use a private name of vLLM's, or behaviour that it does not document
    hooks       the methods of vLLM's that kvconn wraps, where vLLM offers no hook
    outputs     seeing the outputs of vLLM's steps and adding to them, for the first token
    steps       shortcuts in a decoder's steps: fewer sleeps, and fewer searches of the cache
    protocols   what kvconn uses of each object that vLLM hands it

The adapter reaches all of their names as `compat.NAME`. It imports vLLM's public names where it
uses them. `load_connector` imports the whole adapter, and so reports a name that is gone.

The plugin and `kvconn doctor` import this package, and must work with any vLLM or with none. So it
imports neither vLLM nor torch until a function is called.
"""

from kvconn.engines.vllm.compat.hooks import *  # noqa: F403
from kvconn.engines.vllm.compat.outputs import *  # noqa: F403
from kvconn.engines.vllm.compat.private import *  # noqa: F403
from kvconn.engines.vllm.compat.protocols import *  # noqa: F403
from kvconn.engines.vllm.compat.steps import *  # noqa: F403
from kvconn.engines.vllm.compat.version import *  # noqa: F403
