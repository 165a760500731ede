from cafm.core.contracts.flow import *  # noqa: F403
