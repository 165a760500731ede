from cafm.core.contracts.training import *  # noqa: F403
