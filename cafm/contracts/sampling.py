from cafm.core.contracts.sampling import *  # noqa: F403
