from cafm.core.contracts.evaluation import *  # noqa: F403
