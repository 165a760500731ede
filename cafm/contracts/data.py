from cafm.core.contracts.data import *  # noqa: F403
