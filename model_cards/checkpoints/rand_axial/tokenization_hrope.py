from hrope_hf.model.tokenization_hrope import *  # noqa: F403
