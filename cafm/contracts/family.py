from cafm.core.contracts.family import *  # noqa: F403
from cafm.core.registry import spec_for  # noqa: F401
from cafm.core.stored import (
    StoredModel,  # noqa: F401
    make_card,  # noqa: F401
)
